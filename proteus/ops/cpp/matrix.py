"""The rules with a matrix state, through matrix.cpp."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus.ops.chunks import opening_tokens, zero_padded
from proteus.ops.cpp import call, library, padded
from proteus.ops.first_order import first_order_only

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
    openings = F.pad(opening_tokens(mask, len(k), keys, k.device), (0, more_keys))
    y, memory = _Recurrence.apply(
        openings.contiguous(),
        zero_padded(memory, more_values, more_keys),
        *(zero_padded(x, more_keys) for x in (q, k)),
        zero_padded(v, more_values),
        None if p is None else zero_padded(p, more_keys),
        log_decay.contiguous(),
        None if beta is None else beta.contiguous(),
    )
    return y[..., :values] if more_values else y, memory[..., :keys, :values]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, openings: Tensor, state: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        state, y, saved = state.clone(), torch.empty_like(inputs[2]), None
        if any(ctx.needs_input_grad):
            saved = state.new_empty(-(-y.shape[1] // (CHUNK * SPAN)), *state.shape)
        _run("forward", inputs, openings, state, saved, y)
        ctx.save_for_backward(openings, saved, *inputs)
        return y, state

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_y: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
        openings, saved, *inputs = ctx.saved_tensors
        d_state = d_state.clone(memory_format=torch.contiguous_format)
        gradients = [None if x is None else torch.empty_like(x) for x in inputs]
        _run("backward", inputs, openings, d_state, saved, d_y.contiguous(), *gradients)
        return None, d_state, *gradients


def _run(name: str, inputs: Any, openings: Tensor, state: Tensor, *others: Tensor | None) -> None:
    batch, heads, keys, values = state.shape
    kernel = getattr(library("matrix", state.dtype, K=keys, V=values), name)
    lag, threads = int(inputs[3] is not None), min(batch * heads, torch.get_num_threads())
    call(
        kernel,
        batch * heads,
        heads,
        inputs[0].shape[1],
        SPAN,
        lag,
        threads,
        *inputs,
        openings,
        state,
        *others,
    )
