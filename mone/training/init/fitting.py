"""`init.name=answers`: write rates and addresses that are fitted to the training answers.

It goes on from `start_memory`. The first head keeps the constant that gives the entries their key.
The others store the answers, and their reads are normalized, so that an entry is as strong after
one write as after thousands. The read-out stays the backbone's own, and is left to training.
"""

import random
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parametrize

from mone.model.adapters import Attention
from mone.model.attention import Rotary
from mone.model.memory import LayerMemory
from mone.training.coordinates import fold_coordinates
from mone.training.init.changes import train_as_changes
from mone.training.init.induction import STORING, anywhere
from mone.training.init.linalg import inverse_root
from mone.training.init.located import Answer
from mone.training.init.values import Codebook

RATE_LOGIT = 16.0  # of an answer. Filler gets at most its negative, which is a rate of 1e-7.
SHUT = -40.0  # the logit of the other rates
NEWTON_STEPS = 6
# W_in and W_gate are made this much larger, or the steps of AdamW would blur the fitted addresses.
STEADY = 10.0
HEADROOM = 1e6  # in the norms of W_out's rows, so that a long text does not fill them
# A step writes `GROUPS` memories of `GROUP` single answers, and `RECURRING` of a recurring one.
GROUPS, GROUP, RECURRING = 8, 4, 4
SHARPNESS = 12.0  # the logit of a token that is all that a query recalls
STEP_SIZE, DECAY = 0.02, 0.1
ANSWERS_PER_STEP, MOST_STEPS = 2, 4000  # few answers get few steps, or they would be memorized
TYPICAL = 64  # the answers on which the size of a write is measured


@torch.no_grad()
def fit_to_answers(
    memory: LayerMemory, frozen: Attention, rotary: Rotary, answers: list[Answer], book: Codebook
) -> None:
    """Have the memory write answers alone, and each query recall its own token."""
    _skip_filler(memory, answers)
    memory.start[STORING, :2, 1:] *= STEADY
    memory.start[STORING, 2, 0] *= STEADY**4  # the constant grows as a read does
    memory.start[STORING, 2, 1:] *= HEADROOM
    answers = [each.only(each.is_answer | (_rates(memory, each.written) > 1)) for each in answers]
    # On a copy, since a parametrization reorders a module's parameters.
    trial = Trial(deepcopy(memory), frozen, rotary, book)
    before = trial.write_size(answers[:TYPICAL])
    _descend(trial, answers)
    trial.memory.start[STORING, 1, 1:] *= before / trial.write_size(answers[:TYPICAL])
    memory.load_state_dict(trial.memory.state_dict())


def _skip_filler(memory: LayerMemory, answers: list[Answer]) -> None:
    marked = torch.cat([each.written[each.is_answer] for each in answers])
    filler = torch.cat([each.written[~each.is_answer] for each in answers])
    classifier = RATE_LOGIT * _classifier(marked.float(), filler.float())
    weight = memory.rate.weight.view(memory.settings.heads, 3, -1)
    bias = memory.rate.bias.fill_(SHUT).view(-1, 3)
    weight[STORING, 2] = classifier[:-1]
    bias[STORING, 2] = classifier[-1]


def _classifier(answers: Tensor, filler: Tensor) -> Tensor:
    """Return the affine map [hidden + 1] that gives answers 1, and filler -1 or less."""
    answers, filler = (F.pad(x, (0, 1), value=1.0) for x in (answers, filler))
    of_answers = answers.T @ answers
    missed = filler
    for _ in range(NEWTON_STEPS):  # least squares, over the filler that is still too high
        root = inverse_root((of_answers + missed.T @ missed).double(), 1e-3)
        weights = (root @ root @ (answers.sum(0) - missed.sum(0)).double()).to(answers)
        missed = filler[filler @ weights > -1]
    return weights


def _rates(memory: LayerMemory, written: Tensor) -> Tensor:
    return F.softplus(memory.rate(written.float())[:, -1])


class Trial:
    """A memory whose reads are decoded directly, so that no later layer has to run."""

    def __init__(
        self, memory: LayerMemory, frozen: Attention, rotary: Rotary, book: Codebook
    ) -> None:
        self.memory, self.frozen, self.rotary, self.book = memory, frozen, rotary, book
        spread = F.normalize(memory.own.up["v_proj"].weight[:, : book.words.shape[1]], dim=0)
        spread = spread.unflatten(0, (memory.settings.heads, -1))[STORING].flatten(0, 1)
        self.decode = spread / (len(spread) / 2) ** 0.5  # gives a lone write's code the length 1

    def loss(self, groups: list[list[Answer]]) -> Tensor:
        """Write each group into a memory of its own, and ask for all of its answers' tokens."""
        answers = [answer for group in groups for answer in group]
        written = torch.cat([answer.written for answer in answers]).float()
        asking = torch.cat([answer.asking for answer in answers]).float()
        writes = [sum(len(answer.written) for answer in group) for group in groups]
        asks = [sum(len(answer.asking) for answer in group) for group in groups]
        keys = self._keys(written) * _rates(self.memory, written).detach()[:, None]  # [H, M, D]
        queries = self._queries(asking)  # [H, A, D]
        values = self._values(written)  # [H, M, D]
        parts = zip(
            queries.split(asks, 1), keys.split(writes, 1), values.split(writes, 1), strict=True
        )
        reads = torch.cat([q @ k.mT @ v for q, k, v in parts], 1)
        reads = F.rms_norm(reads, reads.shape[-1:], eps=1e-6).transpose(0, 1).flatten(1)
        logits = SHARPNESS * reads @ self.decode @ self.book.words.T
        wanted = torch.cat([answer.tokens[answer.sources] for answer in answers])
        return F.cross_entropy(logits, torch.searchsorted(self.book.tokens, wanted))

    def write_size(self, answers: list[Answer]) -> Tensor:
        return self._keys(
            torch.cat([each.written[each.sources] for each in answers]).float()
        ).norm()

    def _keys(self, x: Tensor) -> Tensor:
        return self._hidden(self.memory.keys(x, self.frozen.k_proj(x), anywhere(x, self.rotary)))

    def _queries(self, x: Tensor) -> Tensor:
        return self._hidden(self.memory.queries(x, self.frozen.q_proj(x), anywhere(x, self.rotary)))

    def _values(self, x: Tensor) -> Tensor:
        values = self.memory.values(x, self.frozen.v_proj(x), anywhere(x, self.rotary))
        return values[:, STORING].transpose(0, 1)

    def _hidden(self, addresses: Tensor) -> Tensor:
        """[N, heads, D] -> the storing heads' hidden units, without the constant one."""
        addresses = addresses[:, STORING].transpose(0, 1)
        w_in, w_gate = self.memory.start[STORING, :2, 1:].unbind(1)
        return F.silu(addresses @ w_in.mT) * (addresses @ w_gate.mT)


def _descend(trial: Trial, answers: list[Answer]) -> None:
    changes = train_as_changes(trial.memory, answers)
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
