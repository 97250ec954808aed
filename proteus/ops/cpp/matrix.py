"""The rules with a matrix state, through matrix.cpp."""

from typing import Any

import torch
from torch import Tensor

from proteus.ops.chunks import opening_tokens, zero_padded
from proteus.ops.cpp import call, library, padded
from proteus.ops.custom import custom_op

CHUNK = 16
SPAN = 16  # chunks between the states that are kept for the backward pass


def recur(
    memory: Tensor,
    mask: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    p: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run RetNet; with `beta`, gated DeltaNet; with `p` too, Comba."""
    keys, values = memory.shape[-2:]
    more_keys, more_values = padded(keys) - keys, padded(values) - values
    openings = zero_padded(opening_tokens(mask, len(k), keys, k.device), more_keys)
    y, memory = _recurrence(
        zero_padded(memory, more_values, more_keys),
        *(zero_padded(x, more_keys) for x in (q, k)),
        zero_padded(v, more_values),
        None if p is None else zero_padded(p, more_keys),
        log_decay.contiguous(),
        None if beta is None else beta.contiguous(),
        openings,
    )
    return y[..., :values] if more_values else y, memory[..., :keys, :values]


def _saved_like(state: Tensor, q: Tensor, *_: object) -> list[Tensor]:
    return [state.new_empty(-(-q.shape[1] // (CHUNK * SPAN)), *state.shape)]


def _forward(keep: bool, state: Tensor, *arguments: Any) -> list[Tensor]:
    *inputs, openings = arguments
    state, y = state.clone(), torch.empty_like(inputs[2])
    saved = _saved_like(state, *inputs) if keep else []
    _run("forward", inputs, openings, state, saved[0] if keep else None, y)
    return [y, state, *saved]


def _backward(
    d_y: Tensor, d_state: Tensor, saved: list[Tensor], _: Tensor, *arguments: Any
) -> list[Tensor | None]:
    (*inputs, openings), d_state = arguments, d_state.clone()
    gradients = [None if x is None else torch.empty_like(x) for x in inputs]
    _run("backward", inputs, openings, d_state, saved[0], d_y, *gradients)
    return [d_state, *gradients]


_recurrence = custom_op(
    "matrix_cpp",
    "Tensor state, Tensor q, Tensor k, Tensor v, Tensor? p, Tensor log_decay, Tensor? beta",
    "Tensor openings",
    _forward,
    _backward,
    _saved_like,
)


def _run(name: str, inputs: Any, openings: Tensor, state: Tensor, *others: Tensor | None) -> None:
    batch, heads, keys, values = state.shape
    kernel = getattr(library("matrix", state.dtype, K=keys, V=values), name)
    length, lag = inputs[0].shape[1], inputs[3] is not None
    sizes = batch * heads, heads, length, SPAN, lag, torch.get_num_threads()
    call(kernel, *sizes, *inputs, openings, state, *others)
