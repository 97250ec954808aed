"""Forward and backward of `titans.fused`, in Triton, a span of chunks at a time.

Only the keys' path is serial, with one program per head. It leaves each chunk's state in a
workspace, where the other kernels run one program per head and chunk. The state, 256 KB at the
paper's shapes, would fill a multiprocessor's registers, so it passes through in tiles of units.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from proteus.ops.titans.fused import Problem
from proteus.ops.titans.triton.fragments import from_fragments, to_fragments
from proteus.ops.titans.triton.keys import (
    share_gradients,
    write,
    write_backward,
    write_gradients,
)
from proteus.ops.titans.triton.queries import read, read_backward, read_gradients

SPAN = 32  # chunks between the states that are kept for the backward pass
TILE = 128  # units, of which each warp takes 16
SERIAL = (write, write_backward)


class Workspace(NamedTuple):
    """What one span's kernels hand to one another; `tiles` names the planes."""

    states: Tensor  # [SPAN + 1, B*H, 4, D, K]: before each chunk, and after the last
    by_unit: Tensor  # [SPAN, B*H, 2, D, C]
    delta_y: Tensor  # [SPAN, B*H, C, K]
    bounds: Tensor  # [SPAN, B*H, C]

    @classmethod
    def empty(cls, problem: Problem, state: Tensor) -> "Workspace":
        (sequences, _, units, width), size = state.shape, problem.shares.shape[-1]
        span = min(SPAN, problem.chunks)
        shapes = ((2, units, size), (size, width), (size,))
        states = state.new_empty(span + 1, *state.shape)
        return cls(states, *(state.new_empty(span, sequences, *shape) for shape in shapes))


def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def saved_like(state: Tensor, shares: Tensor) -> list[Tensor]:
    return [state.new_empty(-(-shares.shape[1] // SPAN), *state.shape)]


def forward(problem: Problem, state: Tensor, keep: bool) -> tuple[Tensor, Sequence[Tensor]]:
    output, work = torch.empty_like(problem.q), Workspace.empty(problem, state)
    problem = problem._replace(initial=to_fragments(problem.initial))
    spans, latest = _spans(problem), to_fragments(state)
    saved = saved_like(state, problem.shares) if keep else []
    for index, span in enumerate(spans):
        work.states[0] = latest
        work.states[len(span)] = work.states[0]  # for the locked tiles, which no kernel visits
        if keep:
            saved[0][index] = latest
        _launch(problem, span, work, write)
        _launch(problem, span, work, read, output)
        latest = work.states[len(span)]
    state.copy_(from_fragments(latest))
    return output, saved


def backward(
    problem: Problem, saved: Sequence[Tensor], d_state: Tensor, gradients: Sequence[Tensor]
) -> None:
    d_output, d_q, d_k, d_v, d_shares, d_initial = gradients
    problem = problem._replace(initial=to_fragments(problem.initial))
    work, latest = Workspace.empty(problem, d_state), to_fragments(d_state)
    d_states, d_delta_y = torch.empty_like(work.states), torch.empty_like(work.delta_y)
    d_by_unit = d_state.new_empty(*work.by_unit.shape[:2], 6, *work.by_unit.shape[3:])
    # One per chunk, summed here: atomic sums would differ from run to run.
    d_initials = d_state.new_empty(len(work.bounds), *d_initial.shape)
    for index, span in reversed(list(enumerate(_spans(problem)))):
        work.states[0], d_states[len(span)] = saved[0][index], latest
        d_states[0] = d_states[len(span)]
        launch = partial(_launch, problem, span, work)
        launch(write)
        launch(read_backward, d_output, d_by_unit, d_shares)
        launch(read_gradients, d_output, d_by_unit, d_delta_y, d_q, d_k, d_shares)
        launch(write_backward, d_output, d_by_unit, d_delta_y, d_states, d_v)
        launch(share_gradients, d_states, d_shares)
        launch(write_gradients, d_by_unit, d_states, d_v, d_k, d_initials)
        d_initial += d_initials[: len(span)].sum(0)
        latest = d_states[0]
    d_initial.copy_(from_fragments(d_initial))
    d_state.copy_(from_fragments(latest))


def settings(width: int, units: int, chunk: int, exact: bool) -> dict[str, Any]:
    """Return what the kernels are compiled for."""
    tile = min(units, TILE)
    fixed = {"K": width, "D": units, "C": chunk, "TILE": tile, "DOT": "ieee" if exact else "tf32x3"}
    # With more stages, a load could run ahead of the chunk that stores it.
    return fixed | {"num_warps": max(4, tile // 16), "num_stages": 1}


def _spans(problem: Problem) -> list[range]:
    return [range(problem.chunks)[first : first + SPAN] for first in range(0, problem.chunks, SPAN)]


def _launch(problem: Problem, span: range, work: Workspace, kernel: Any, *more: Tensor) -> None:
    _, sequences, _, units, width = work.states.shape
    grid = (sequences, 1 if kernel in SERIAL else len(span))
    sizes = (problem.q.shape[2], problem.chunks, span.start, len(span))
    fixed = settings(width, units, problem.shares.shape[-1], problem.exact)
    with torch.cuda.device(problem.q.device if problem.q.is_cuda else -1):
        kernel[grid](*problem[:-1], *work, *more, *sizes, **fixed)
