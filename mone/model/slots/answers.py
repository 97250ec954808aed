"""Reading an answer from slots, token by token.

Slots speak only after the tokens that ended each prompt of their training, such as ` Answer:`, and
until that answer's end. Everywhere else the model is its backbone.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from mone.model.slots import bits
from mone.model.slots.lexicon import CODE
from mone.model.slots.memory import Ring, Slots
from mone.ops import without_autocast

LONGEST_QUESTION, LONGEST_ANSWER = 96, 32  # tokens. Of a longer question, the end counts.
LIKELY_SLOTS, TOKENS_PER_SLOT = 8, 2  # that are decoded for an answer's first token
FEW_SLOTS = 128  # chosen on held-out training paragraphs


def prompt_before(slots: Slots, tokens: list[int], place: int) -> slice | None:
    """Return where the prompt stands, if the token after `place` belongs to an answer."""
    marker, end = slots.lexicon.marker(), int(slots.lexicon.end)
    for stop in range(place + 1, max(place - LONGEST_ANSWER, 0), -1):
        if tokens[stop - 1] == end:
            return None
        if tokens[max(0, stop - len(marker)) : stop] == marker:
            return prompt_until(slots, tokens, stop)
    return None


def prompt_until(slots: Slots, tokens: list[int], stop: int) -> slice:
    """A prompt begins after the end of an earlier answer, or of a system message."""
    marker, end = slots.lexicon.marker(), int(slots.lexicon.end)
    starts = range(stop - len(marker), max(0, stop - LONGEST_QUESTION), -1)
    return slice(next((start for start in starts if tokens[start - 1] == end), starts.stop), stop)


class Starts(NamedTuple):
    """The likely first tokens of an answer, the best one first. Both are [N]."""

    tokens: Tensor
    positions: Tensor  # in the ring: R times the slot, plus the place in its run


class Reading:
    """One question to one memory.

    Args:
        ring: a state without its batch axis.
        x: [J, hidden], the layer's normed input at the prompt's `tokens`.
    """

    def __init__(self, slots: Slots, ring: Ring, x: Tensor, tokens: Tensor) -> None:
        self.slots, self.ring, self.tokens = slots, ring, tokens
        self.codes = slots.lexicon.codes
        self.question, self.route = slots.route(x[None], tokens[None], ring.bits, ring.runs)
        self.top = self.route.logits.max()

    def next_token(self, answer: Tensor, x: Tensor) -> int:
        """Return what follows `answer` [A]. x [hidden] is the layer's input at the last token."""
        lexicon = self.slots.lexicon
        with without_autocast(x):
            if not len(answer):
                return int(lexicon.unknown if self.absent() > 0 else self.likely.tokens[0])
            if len(answer) == LONGEST_ANSWER or answer[0] == lexicon.unknown:
                return int(lexicon.end)
            if (read := self.following(answer)) is None:
                return int(lexicon.end)
            token, ending = (self.codes @ read[:CODE]).argmax(), read[CODE:]
            is_echo = self.slots.is_echo(token[None], self.tokens)
            x, summary = self.slots.whitened(x[None]), self.question.summary.float()
            stops = self.slots.stopper(x, summary, ending[None], is_echo) > 0
        return int(lexicon.end if stops else token)

    def absent(self) -> Tensor:
        """Return the logit that the memory has no answer.

        Chance matches add up with the text's length, so beyond a few slots their mean counts.
        """
        filled = self.ring.runs.clamp(max=len(self.ring.bits))
        mass = self.starts[:, CODE:].sum() / (filled / FEW_SLOTS).clamp(min=1)
        return self.route.absent[0] - self.top - mass.log()

    @cached_property
    def starts(self) -> Tensor:
        """[S, CODE + R]: the sum of a slot's codes, weighted as first tokens, and the weights."""
        return ((self.route.logits[0] - self.top).exp()[:, None] @ self.ring.starts)[:, 0]

    @cached_property
    def likely(self) -> Starts:
        """Matching pursuit: take a slot's strongest token, subtract its code, and repeat."""
        masses, run = self.starts[:, CODE:], self.slots.settings.run
        slots = masses.sum(1).topk(min(LIKELY_SLOTS, len(masses))).indices
        strongest = masses[slots].topk(min(TOKENS_PER_SLOT, run))
        rest, found = self.starts[slots, :CODE], []
        for weight, place in zip(strongest.values.T, strongest.indices.T, strict=True):
            token = (rest @ self.codes.T).argmax(-1)
            rest = rest - weight[:, None] * self.codes[token]
            found.append((weight, token, run * slots + place))
        weights, tokens, positions = map(torch.cat, zip(*found, strict=True))
        echoes = self.route.echo[0] * self.slots.is_echo(tokens, self.tokens)
        order = (weights * echoes.exp()).argsort(descending=True)
        return Starts(tokens[order], positions[order])

    def following(self, answer: Tensor) -> Tensor | None:
        """Return what the text has after `answer`, if it has the answer and goes on."""
        starts = self.likely.positions[self.likely.tokens == answer[0]]
        return read_after(self.slots, self.ring, starts[0], answer) if len(starts) else None


def read_after(slots: Slots, ring: Ring, start: Tensor, passage: Tensor) -> Tensor | None:
    """Return [CODE + ENDING] of the token after a `passage` [A] that begins at position `start`."""
    position, run = (start + len(passage)) % slots.capacity, slots.settings.run
    slot, place, words = position // run, position % run, slots.lexicon.words(passage)
    has_word = bits.holds(ring.bits[slot][None], words)[-1, 0, 0]
    if not (has_word and ring.starts[slot, :, CODE + place].any()):
        return None
    return slots.key_after(words.single[-1], place) @ ring.follows[slot]
