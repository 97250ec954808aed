"""Several questions about one context, each asked as a text of its own.

    a row    question answer <end> question answer
    apart    question answer
             question answer

A context is then written once for all of them, and no question sees an earlier answer.
"""

import torch
from torch import Tensor

from common.data.batches import NO_TOKEN
from mone.model.memory import FastWeights
from mone.model.network import MoNe, State


def question_spans(asked: Tensor) -> list[tuple[int, int, int]]:
    """Return each question's row, first input and end, from where the targets are, bool [B, T]."""
    spans: list[tuple[int, int, int]] = []
    is_last = asked & ~torch.cat([asked[:, 1:], asked.new_zeros(len(asked), 1)], 1)
    for row, column in is_last.nonzero().tolist():
        follows = spans and spans[-1][0] == row
        spans.append((row, spans[-1][2] + 1 if follows else 0, column + 1))
    return spans


def ask_apart(
    model: MoNe, tokens: Tensor, asked: Tensor, first: Tensor, state: State, early_exit: bool
) -> tuple[Tensor, dict[int, Tensor], Tensor]:
    """Return the outputs of `MoNe.ask` and the positions, all laid out like `tokens` [B, T].

    Args:
        first: [B, 1], the position at which a row's questions begin.
    """
    spans = question_spans(asked) or [(0, 0, 1)]
    rows, starts, ends = tokens.new_tensor(spans).T[..., None]
    offsets = torch.arange(max(end - start for _, start, end in spans), device=tokens.device)
    columns, real = (starts + offsets).clamp(max=tokens.shape[1] - 1), starts + offsets < ends
    own = {i: FastWeights(fast.weights[rows[:, 0]], fast.velocity) for i, fast in state.items()}
    positions = first[rows[:, 0]] + offsets
    apart = tokens[rows, columns].where(real, NO_TOKEN)
    hidden, inputs = model.ask(apart, positions, own, early_exit)
    places = rows.expand_as(columns)[real], columns[real]

    def together(x: Tensor) -> Tensor:
        return x.new_zeros(*tokens.shape, *x.shape[2:]).index_put(places, x[real])

    return together(hidden), {i: together(inputs[i]) for i in model.layers}, together(positions)
