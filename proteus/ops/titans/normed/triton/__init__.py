"""Forward and backward of `normed.fused`, in Triton.

One program runs one head. Its state, 256 KB at the paper's shapes, is more than a multiprocessor
holds, so it stays in global memory and passes through in tiles of units. Locked tiles are skipped.
Activations are [token, unit or coordinate].
"""

from typing import Any

import torch
from torch import Tensor

from proteus.ops.titans.normed.fused import Problem
from proteus.ops.titans.normed.triton.backward_pass import backward_kernel
from proteus.ops.titans.normed.triton.forward_pass import forward_kernel

TILE = 32  # units
SPAN = 32  # chunks between the states that are kept for the backward pass
LAUNCH = {"num_warps": 8, "num_stages": 1}  # a load must not run ahead of the chunk that stores it


def padded(width: int) -> int:
    return max(TILE, 1 << (width - 1).bit_length())


def saved_like(state: Tensor, shares: Tensor) -> Tensor:
    return state.new_empty(-(-shares.shape[1] // SPAN), *state.shape)


def forward(problem: Problem, state: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
    read, firsts = torch.empty_like(problem.q), range(0, problem.chunks, SPAN)
    saved = saved_like(state, problem.shares) if keep else None
    for span, first in enumerate(firsts):
        if saved is not None:
            saved[span] = state
        _launch(forward_kernel, problem, first, state, read, READS=True)
    return read, saved


def backward(problem: Problem, saved: Tensor, d_read: Tensor, d_state: Tensor) -> list[Tensor]:
    gradients = [*(torch.empty_like(d_read) for _ in range(3)), torch.empty_like(problem.shares)]
    states = d_state.new_empty(min(SPAN, problem.chunks), *d_state.shape)
    for span in reversed(range(len(saved))):
        _launch(forward_kernel, problem, span * SPAN, saved[span].clone(), states, READS=False)
        _launch(backward_kernel, problem, span * SPAN, d_state, states, d_read, *gradients)
    return gradients


def constants(width: int, units: int, chunk: int, exact: bool) -> dict[str, Any]:
    return {"K": width, "D": units, "C": chunk, "TILE": TILE, "DOT": "ieee" if exact else "tf32x3"}


def _launch(
    kernel: Any, problem: Problem, first: int, state: Tensor, *more: Tensor, **flags: bool
) -> None:
    sequences, _, units, width = state.shape
    sizes = (
        problem.q.shape[2],
        problem.chunks,
        first,
        min(SPAN, problem.chunks - first),
        problem.width,
    )
    fixed = constants(width, units, problem.shares.shape[-1], problem.exact)
    with torch.cuda.device(state.device if state.is_cuda else -1):
        kernel[(sequences,)](*problem[:5], state, *more, *sizes, **fixed, **flags, **LAUNCH)
