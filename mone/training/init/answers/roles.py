"""Which heads store which of the answers' tokens, and where they are read.

An answer's first token is found by its subject, which is a faint trace in a layer's input. Later
tokens are found by those before them, which are loud there. One linear map cannot serve both, so
the first token has a head of its own, and so do the next two, which need both.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.memory import LayerMemory
from mone.training.init.answers.located import Answer
from mone.training.init.linalg import classifier

STORING = slice(1, None)  # the first head gives the entries their key
OPENINGS = (range(0, 1), range(1, 3))  # the tokens of an answer that have heads of their own
RATE_LOGIT = 16.0  # of an answer. Filler gets at most its negative, which is a rate of 1e-7.
SHUT = -40.0  # the logit of the other rates
GATE_LOGIT = 2.5  # of a head, where it is to be read
OPEN_GATE = float(F.silu(torch.tensor(GATE_LOGIT)))


class Addressed(NamedTuple):
    """The layer's normed inputs at the tokens that some heads are for."""

    heads: slice
    ranks: slice  # of the adapters for keys and queries
    written: Tensor  # [N, hidden], at tokens that are to be recalled
    asking: Tensor  # [N, hidden], at the tokens that predict them


class Role(NamedTuple):
    heads: slice
    first: int  # of an answer's tokens
    end: float

    def takes(self, answer: Answer) -> Tensor:
        """Return bool [A]. An answer that recurs has no subject, and so no opening."""
        places = torch.arange(len(answer.sources)) + OPENINGS[-1].stop * answer.recurs
        return (self.first <= places) & (places < self.end)

    def addressed(self, answers: list[Answer], ranks: slice) -> Addressed:
        written = [each.written[each.sources[self.takes(each)]] for each in answers]
        asking = [each.asking[self.takes(each)] for each in answers]
        return Addressed(self.heads, ranks, torch.cat(written).float(), torch.cat(asking).float())


def one_role(heads: int) -> list[Role]:
    return [Role(slice(STORING.start, heads), 0, math.inf)]


def roles_for(answers: list[Answer], heads: int) -> list[Role]:
    """Divide the storing heads, if there are several and some answers are more than an opening."""
    long = sum(len(each.sources) > OPENINGS[-1].stop for each in answers if not each.recurs)
    openings = OPENINGS[: heads - STORING.start - 1] if long > 1 else ()
    roles = [
        Role(slice(head, head + 1), tokens.start, tokens.stop)
        for head, tokens in enumerate(openings, STORING.start)
    ]
    # The other heads begin at the last opening's end or before, so two may share a token.
    return [*roles, Role(slice(STORING.start + len(roles), heads), len(roles), math.inf)]


def share_ranks(roles: list[Role], answers: list[Answer], rank: int) -> list[Addressed]:
    """Give each role its heads' share of the adapters' rank."""
    storing = roles[-1].heads.stop - STORING.start

    def rank_at(head: int) -> int:
        return (head - STORING.start) * rank // storing

    return [
        role.addressed(answers, slice(rank_at(role.heads.start), rank_at(role.heads.stop)))
        for role in roles
    ]


def set_rates(
    memory: LayerMemory, roles: list[Role], answers: list[Answer], filler: Tensor
) -> None:
    """Have each head write its own tokens alone, and to W_out alone. `filler` is [N, hidden]."""
    weight = memory.rate.weight.view(memory.settings.heads, 3, -1)
    bias = memory.rate.bias.fill_(SHUT).view(-1, 3)
    for role in roles:
        stored, skipped = _written(role, answers)
        rate = RATE_LOGIT * classifier(stored, torch.cat([filler, skipped]))
        weight[role.heads, 2], bias[role.heads, 2] = rate[:-1], rate[-1]


def set_gates(
    memory: LayerMemory, roles: list[Role], answers: list[Answer], unasked: Tensor
) -> None:
    """Have each head read where its own tokens are predicted, and not at `unasked` [N, hidden]."""
    if memory.token_gate is None:
        return
    heads = memory.settings.heads
    asking = torch.cat([each.asking for each in answers]).to(unasked)
    for role in roles:
        is_taken = torch.cat([role.takes(each) for each in answers])
        gate = GATE_LOGIT * classifier(asking[is_taken], torch.cat([unasked, asking[~is_taken]]))
        memory.token_gate.weight[role.heads] = gate[:-1]
        memory.token_gate.bias[role.heads] = gate[-1]
        # However few of the heads are read, they give a whole code.
        output_gate = memory.gate.view(heads, -1)[role.heads]
        output_gate *= (heads - STORING.start) / len(output_gate) / OPEN_GATE


def _written(role: Role, answers: list[Answer]) -> tuple[Tensor, Tensor]:
    """Return the inputs at the answers' tokens that a role stores, and at those it does not."""
    stored: list[Tensor] = []
    skipped: list[Tensor] = []
    for answer in answers:
        takes = role.takes(answer)
        if answer.recurs:  # at all of its occurrences
            (stored if takes.any() else skipped).append(answer.written[answer.is_answer])
        else:
            stored.append(answer.written[answer.sources[takes]])
            skipped.append(answer.written[answer.sources[~takes]])
    nothing = answers[0].written[:0]
    return torch.cat(stored), torch.cat([nothing, *skipped])
