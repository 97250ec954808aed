"""Addresses and values that are fitted by gradient descent, so that a query recalls its own token.

Reads are normalized, so that an entry is as strong after one write as after thousands.
"""

import math
import random
from copy import copy, deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parametrize

from mone.training.coordinates import fold_coordinates
from mone.training.init.answers.changes import train_as_changes
from mone.training.init.answers.codes import Codebook
from mone.training.init.answers.located import Answer
from mone.training.init.answers.roles import STORING, Addressed
from mone.training.init.induction import anywhere
from mone.training.init.layers import Layer

# A step writes `GROUPS` memories of `GROUP` single answers, and `RECURRING` of a recurring one.
GROUPS, GROUP, RECURRING = 8, 4, 8
MARGIN = 4.0  # of a token that is all that a query recalls, over the log of the others' number
STEP_SIZE, DECAY = 0.02, 0.1
ANSWERS_PER_STEP, MOST_STEPS = 2, 6000  # few answers get few steps, or they would be memorized
TYPICAL = 256  # the tokens on which the size of a write or a read is measured


class Trial:
    """A memory whose reads are decoded directly, so that no later layer has to run."""

    def __init__(self, layer: Layer, book: Codebook, recover: Tensor) -> None:
        """`recover` [rank, hidden] maps a read to its code."""
        self.memory, self.book = layer.memory, book
        self.frozen, self.rotary = layer.attention.frozen, layer.seen.rotary
        gated = (recover.float() * self.memory.gate).unflatten(1, (self.memory.settings.heads, -1))
        self.decode = gated[:, STORING].flatten(1).T

    def loss(self, groups: list[list[Answer]]) -> Tensor:
        """Write each group into a memory of its own, and ask for all of its answers' tokens."""
        answers = [answer for group in groups for answer in group]
        written = torch.cat([answer.written for answer in answers]).float()
        asking = torch.cat([answer.asking for answer in answers]).float()
        writes = [sum(len(answer.written) for answer in group) for group in groups]
        asks = [sum(len(answer.asking) for answer in group) for group in groups]
        counts = torch.cat([answer.counts for answer in answers])
        rates = counts * self.rates(written)
        keys = self._keys(written) * rates[..., None]  # [H, M, D]
        queries = self._queries(asking)  # [H, A, D]
        values = self._values(written)  # [H, M, D]
        parts = zip(
            queries.split(asks, 1), keys.split(writes, 1), values.split(writes, 1), strict=True
        )
        reads = torch.cat([q @ k.mT @ v for q, k, v in parts], 1)
        reads = F.rms_norm(reads, reads.shape[-1:], eps=1e-6).transpose(0, 1)
        reads = (reads * self._gates(asking)).flatten(1)
        logits = (MARGIN + math.log(len(self.book.words))) * reads @ self.decode @ self.book.words.T
        wanted = torch.cat([answer.tokens[answer.sources] for answer in answers])
        return F.cross_entropy(logits, torch.searchsorted(self.book.tokens, wanted))

    def write_size(self, addressed: Addressed) -> Tensor:
        return self._keys(addressed.written[:TYPICAL]).norm()

    def read_sizes(self, addressed: Addressed) -> Tensor:
        """Return how much each storing head reads of a token that was written once, [H]."""
        written, asking = addressed.written[:TYPICAL], addressed.asking[:TYPICAL]
        matches = (self._keys(written) * self._queries(asking)).sum(-1) * self.rates(written)
        sizes = matches.abs() * self._values(written).square().mean(-1).sqrt()
        return sizes.mean(1).clamp(min=1e-6)

    @torch.no_grad()
    def rates(self, x: Tensor) -> Tensor:
        """Return the storing heads' rates of W_out, [H, M]."""
        return F.softplus(self.memory.rate(x.float())).unflatten(1, (-1, 3))[:, STORING, 2].T

    @torch.no_grad()
    def _gates(self, x: Tensor) -> Tensor:
        if self.memory.token_gate is None:
            return torch.ones(())
        return F.silu(self.memory.token_gate(x))[:, STORING, None]

    def _keys(self, x: Tensor) -> Tensor:
        return self._hidden(self.memory.keys(x, self.frozen.k_proj(x), anywhere(x, self.rotary)))

    def _queries(self, x: Tensor) -> Tensor:
        return self._hidden(self.memory.queries(x, self.frozen.q_proj(x), anywhere(x, self.rotary)))

    def _values(self, x: Tensor) -> Tensor:
        values = self.memory.values(x, self.frozen.v_proj(x), anywhere(x, self.rotary))
        return values[:, STORING].transpose(0, 1)

    def _hidden(self, addresses: Tensor) -> Tensor:
        """[N, heads, D] -> the storing heads' hidden units, without the unwritten first."""
        addresses = addresses[:, STORING].transpose(0, 1)
        w_in, w_gate = self.memory.start[STORING, :2, 1:].unbind(1)
        return F.silu(addresses @ w_in.mT) * (addresses @ w_gate.mT)


def fit_to_answers(trial: Trial, answers: list[Answer], addressed: list[Addressed]) -> None:
    """Fit the trial's memory."""
    written = [
        each.only(each.is_answer | (trial.rates(each.written) > 1).any(0)) for each in answers
    ]
    spare = copy(trial)
    spare.memory = deepcopy(trial.memory)  # since a parametrization reorders a module's parameters
    _descend(spare, written, addressed)
    trial.memory.load_state_dict(spare.memory.state_dict())


def _descend(trial: Trial, answers: list[Answer], addressed: list[Addressed]) -> None:
    changes = train_as_changes(trial.memory, addressed)
    steps = min(MOST_STEPS, len(answers) // ANSWERS_PER_STEP)
    optimizer = torch.optim.AdamW(changes, STEP_SIZE, (0.9, 0.98), weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.03, steps)
    single = [answer for answer in answers if not answer.recurs]
    recurring = [answer for answer in answers if answer.recurs]
    draw = random.Random(0).sample
    for _ in range(steps):
        # Single answers of different examples meet, so that no pairing can be memorized.
        groups = [draw(single, min(GROUP, len(single))) for _ in range(GROUPS if single else 0)]
        groups += [[answer] for answer in draw(recurring, min(RECURRING, len(recurring)))]
        with torch.enable_grad(), parametrize.cached():
            trial.loss(groups).backward(inputs=changes)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    fold_coordinates(trial.memory)
