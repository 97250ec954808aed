"""Slots: each run of a few tokens is written to the next of a fixed ring of small memories.

A slot has two fast-weight matrices, in which its tokens' codes add up, and a set of hashed words:

    starts     answer type -> the tokens of that type and their places, for an answer's first token
    follows    word and place -> the token after it, and whether an answer would end there
    bits       which words it has, by which a question is routed

B is the batch, N the runs of a segment, R their tokens, S the slots and U the answer types.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.data.batches import NO_TOKEN
from mone.model.adapters import Attention, Projections
from mone.model.kind import MemoryKind
from mone.model.segments import Segment, TokenFeatures
from mone.model.slots import bits
from mone.model.slots.lexicon import CODE, Lexicon, Words, code_of, mixed, previous
from mone.model.slots.networks import (
    ENDING,
    Encoder,
    Question,
    QuestionNetwork,
    Route,
    Router,
    Stopper,
)
from mone.ops import without_autocast
from mone.schema.model import SlotKeys

RIDGE = 0.01  # of the least squares that write `follows`
LARGEST_TYPE = 8.0  # the bound of a type's logit, so that sums of exponentials stay exact enough


class Ring(NamedTuple):
    starts: Tensor  # [B, S, U, CODE + R]. The last channels are the keys, by place in the run.
    follows: Tensor  # [B, S, 2 R, CODE + ENDING]
    bits: Tensor  # uint8 [B, S, BYTES]
    runs: Tensor  # [B]: how many have been written


class Runs(NamedTuple):
    """What some segments write. Each tensor is [B, N, R, ...], but `bits` has no axis R."""

    tokens: Tensor  # `NO_TOKEN` on padding
    types: Tensor  # positive, and 0 on padding
    endings: Tensor
    before: Tensor  # the hash of the word before each token
    bits: Tensor


class Slots(MemoryKind):
    settings: SlotKeys
    mean: Tensor  # of the layer's input
    whitening: Tensor

    def __init__(self, attention: Attention, settings: SlotKeys) -> None:
        super().__init__(attention, settings)
        hidden = self.hidden
        self.lexicon = Lexicon(attention.config.vocab_size)
        self.register_buffer("mean", torch.zeros(hidden))
        self.register_buffer("whitening", torch.eye(hidden))
        self.encoder = Encoder(hidden, settings.width, dilations=(1, 2, 4))
        self.features = nn.Linear(settings.width, settings.types + ENDING)
        self.places = nn.Parameter(torch.zeros(settings.run, settings.types))
        self.question = QuestionNetwork(hidden, settings.width)
        self.router = Router(settings.width, settings.types)
        self.stopper = Stopper(hidden, settings.width)

    @property
    def capacity(self) -> int:
        """In tokens."""
        return self.settings.slots * self.settings.run

    def unwritten(self, batch: int) -> Ring:
        settings, like = self.settings, self.places
        ring = (batch, settings.slots)
        return Ring(
            starts=like.new_zeros(*ring, settings.types, CODE + settings.run),
            follows=like.new_zeros(*ring, 2 * settings.run, CODE + ENDING),
            bits=like.new_zeros(*ring, bits.BYTES, dtype=torch.uint8),
            runs=like.new_zeros(batch, dtype=torch.long),
        )

    def write_segment(
        self, state: Ring, seen: Projections, features: TokenFeatures, segment: Segment
    ) -> Ring:
        return self._added(state, self.runs(seen.x, segment.window))

    def whitened(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.whitening

    def runs(self, x: Tensor, window: Tensor) -> Runs:
        """x [B, T, hidden] is at the last T tokens of `window`."""
        length, run = x.shape[1], self.settings.run
        tokens = window[:, -length:]

        def by_run(x: Tensor, padding: int = 0) -> Tensor:
            pads = (0, 0) * (x.ndim - 2) + (0, -length % run)
            return F.pad(x, pads, value=padding).unflatten(1, (-1, run))

        features = self.features(self.encoder(self.whitened(x), tokens != NO_TOKEN)).float()
        types, endings = by_run(features).split([self.settings.types, ENDING], -1)
        before = Words(*(by_run(previous(x)[:, -length:]) for x in self.lexicon.words(window)))
        tokens = by_run(tokens, NO_TOKEN)
        real = tokens != NO_TOKEN
        types = (LARGEST_TYPE * ((types + self.places) / LARGEST_TYPE).tanh()).exp()
        filters = bits.filter_of(before, real)
        return Runs(tokens, types * real[..., None], endings, before.single, filters)

    def key_after(self, word: Tensor, place: Tensor) -> Tensor:
        """Return the key of the token at `place`, which tells a word's repeats in a run apart."""
        return code_of(mixed(word, place), 2 * self.settings.run)

    def _added(self, ring: Ring, runs: Runs) -> Ring:
        """`follows` gets the least weights under which each word of a run gives its successor."""
        real = runs.tokens != NO_TOKEN
        codes = self.lexicon.codes[runs.tokens.clamp(min=0)]
        with without_autocast(codes):
            starts = torch.cat([runs.types.mT @ codes, runs.types.mT], -1)
            places = torch.arange(self.settings.run, device=real.device)
            keys = self.key_after(runs.before, places) * real[..., None]
            overlaps = keys @ keys.mT + RIDGE * torch.eye(keys.shape[-2], device=keys.device)
            follows = keys.mT @ torch.linalg.solve(overlaps, torch.cat([codes, runs.endings], -1))
        rows = torch.arange(len(real), device=real.device)[:, None]
        slots = ring.runs[:, None] + torch.arange(real.shape[1], device=real.device)
        at = rows, slots % self.settings.slots
        has_text = real.any(-1)

        def replaced(old: Tensor, new: Tensor) -> Tensor:
            """In a full ring the oldest run gives way, as a sum of two would blur both."""
            is_new = has_text.view(*has_text.shape, *[1] * (new.ndim - 2))
            return old.index_put(at, new.where(is_new, old[at]))

        return Ring(
            starts=replaced(ring.starts, starts),
            follows=replaced(ring.follows, follows),
            bits=replaced(ring.bits, runs.bits),
            runs=ring.runs + has_text.sum(1),
        )

    def route(
        self, x: Tensor, tokens: Tensor, filters: Tensor, written: Tensor
    ) -> tuple[Question, Route]:
        """Route the questions `tokens` [Q, J] among `filters` [S, BYTES], of `written` runs."""
        question = self.question(self.whitened(x), tokens != NO_TOKEN)
        matches = bits.holds(filters, self.lexicon.words(tokens))
        return question, self.router(question, matches, written.clamp(max=len(filters)))

    def is_echo(self, tokens: Tensor, question: Tensor) -> Tensor:
        """Return whether each of `tokens` [..., N] has its stem in `question` [..., J]."""
        stems = self.lexicon.stems
        asked = stems[question].where(question != NO_TOKEN, -1)
        return (stems[tokens][..., None] == asked[..., None, :]).any(-1)
