"""Forward and backward of `titans.fused`, through titans.cpp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from proteus.ops.cpp import call, library, padded
from proteus.ops.titans.fused import Problem

__all__ = ["backward", "forward", "padded", "saved_like"]

SPAN = 8  # chunks between the states that are kept for the backward pass


def saved_like(state: Tensor, shares: Tensor) -> list[Tensor]:
    (sequences, _, units, width), (_, chunks, _, size) = state.shape, shares.shape
    return [
        state.new_empty(sequences, -(-chunks // SPAN), *state.shape[1:]),
        # Cheaper to read than to recompute: the queries' pre-activations, delta_y and the bound.
        state.new_empty(sequences, chunks, units + width + 1, size),
    ]


def forward(problem: Problem, state: Tensor, keep: bool) -> tuple[Tensor, Sequence[Tensor]]:
    output, saved = torch.empty_like(problem.q), saved_like(state, problem.shares) if keep else []
    _run("forward", problem, state, *(saved if keep else (None, None)), output)
    return output, saved


def backward(
    problem: Problem, saved: Sequence[Tensor], d_state: Tensor, gradients: Sequence[Tensor]
) -> None:
    _run("backward", problem, d_state, *saved, *gradients)


def _run(name: str, problem: Problem, state: Tensor, *others: Tensor | None) -> None:
    (sequences, _, units, width), heads = state.shape, problem.q.shape[2]
    kernel = library("titans", state.dtype, K=width, C=problem.shares.shape[-1])
    span, threads = min(SPAN, problem.chunks), torch.get_num_threads()
    sizes = (sequences, heads, problem.chunks, span, units, threads)
    call(getattr(kernel, name), *sizes, *problem[:-1], state, *others)
