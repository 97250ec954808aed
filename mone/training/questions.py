"""Asking a batch's questions in training. With `separate_questions`, each is a text of its own:

    a row    question answer <end> question answer
    apart    question answer
             question answer

A context is then written once for all of them, and no question sees an earlier answer.
"""

from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from common.data.batches import NO_TOKEN
from mone.model.fast import FastMoNe
from mone.model.network import State, Streams
from mone.model.state import mapped


class Asked(NamedTuple):
    hidden: Tensor  # [B, T, hidden]: the last hidden states
    streams: Streams
    positions: Tensor  # [B, T], or [1, T] if all rows have the same


def ask(
    model: FastMoNe, tokens: Tensor, state: State, first: Tensor | int, early_exit: bool = False
) -> Asked:
    """Run `tokens` [B, T], whose positions begin at `first` [B, 1].

    Args:
        early_exit: take the last memory layer's attention output for the last hidden state.
    """
    decoder = model.backbone.model
    attachments = model.attachments(state)
    positions = first + torch.arange(tokens.shape[1], device=tokens.device)[None]
    depth = model.layers[-1] if early_exit else len(decoder.layers)
    streams = model.run_cached(tokens, positions, attachments, depth, writing=False)
    x = streams[depth]
    if early_exit:
        rotary = decoder.rotary_emb(x, positions)
        attention = decoder.layers[depth].self_attn
        x, _ = attention(model.normed(depth, x), rotary, attachment=attachments[depth])
    return Asked(decoder.norm(x), streams, positions)


def ask_apart(
    model: FastMoNe,
    tokens: Tensor,
    is_target: Tensor,
    state: State,
    first: Tensor | int,
    early_exit: bool = False,
) -> Asked:
    """Like `ask`, with each question on its own. The results are still laid out like `tokens`."""
    spans = question_spans(is_target) or [(0, 0, 1)]
    rows, starts, ends = tokens.new_tensor(spans).T[..., None]  # each [questions, 1]
    offsets = torch.arange(max(end - start for _, start, end in spans), device=tokens.device)
    columns = (starts + offsets).clamp(max=tokens.shape[1] - 1)
    real = starts + offsets < ends
    questions = tokens[rows, columns].where(real, NO_TOKEN)
    state = mapped(itemgetter(rows[:, 0]), state)
    first = first[rows[:, 0]] if isinstance(first, Tensor) else torch.full_like(rows, first)
    hidden, streams, positions = ask(model, questions, state, first, early_exit)
    places = rows.expand_as(columns)[real], columns[real]

    def together(x: Tensor) -> Tensor:
        return x.new_zeros(*tokens.shape, *x.shape[2:]).index_put(places, x[real])

    hidden = together(hidden)
    return Asked(hidden, {i: together(streams[i]) for i in model.layers}, together(positions))


def question_spans(is_target: Tensor) -> list[tuple[int, int, int]]:
    """Return each question's row, first input and end, from where the targets are, bool [B, T]."""
    spans: list[tuple[int, int, int]] = []
    is_last = is_target & ~torch.cat([is_target[:, 1:], is_target.new_zeros(len(is_target), 1)], 1)
    for row, column in is_last.nonzero().tolist():
        follows = spans and spans[-1][0] == row
        spans.append((row, spans[-1][2] + 1 if follows else 0, column + 1))
    return spans


def split_questions(tokens: Tensor, is_target: Tensor) -> tuple[Tensor, ...]:
    """Cut one row [T] into its questions. Each but the last ends in its answer's end token."""
    return tokens.tensor_split([start for _, start, _ in question_spans(is_target[None])[1:]])
