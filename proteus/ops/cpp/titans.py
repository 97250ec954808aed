"""Forward and backward of `normed.fused`, through titans.cpp."""

import torch
from torch import Tensor

from proteus.ops.cpp import call, library, padded
from proteus.ops.titans.normed.fused import Problem

__all__ = ["backward", "forward", "padded", "saved_like"]

SPAN = 4  # chunks between the states that are kept for the backward pass


def saved_like(state: Tensor, shares: Tensor) -> Tensor:
    return state.new_empty(state.shape[0], -(-shares.shape[1] // SPAN), *state.shape[1:])


def forward(problem: Problem, state: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
    read, saved = torch.empty_like(problem.q), saved_like(state, problem.shares) if keep else None
    _run("forward", problem, state, saved, read)
    return read, saved


def backward(problem: Problem, saved: Tensor, d_read: Tensor, d_state: Tensor) -> list[Tensor]:
    gradients = [*(torch.empty_like(d_read) for _ in range(3)), torch.zeros_like(problem.shares)]
    _run("backward", problem, d_state, saved, d_read, *gradients)
    return gradients


def _run(name: str, problem: Problem, state: Tensor, *others: Tensor | None) -> None:
    (sequences, _, units, width), heads = state.shape, problem.q.shape[2]
    kernel = library("titans", state.dtype, K=width, C=problem.shares.shape[-1])
    threads = min(sequences, torch.get_num_threads())
    sizes = (
        sequences,
        heads,
        problem.chunks,
        min(SPAN, problem.chunks),
        units,
        problem.width,
        threads,
    )
    call(getattr(kernel, name), *sizes, *problem[:5], state, *others)
