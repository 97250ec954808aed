"""The decode step of the built-in rules, through step.cpp. Inputs have one token: [B, 1, H, ...]."""

from functools import cache

import torch
from torch import Tensor

from proteus.ops.cpp import call, library


def matrix(
    state: Tensor,
    mask: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    p: Tensor | None = None,
    decays_error: bool = False,
) -> tuple[Tensor, Tensor]:
    """S = a S + Σ beta k (v - Sᵀp)ᵀ and y = Sᵀq; with `decays_error`, v - a Sᵀp.

    `k` and `v` may hold several pairs along the time axis, oldest first. `beta` is then
    [B, 1, H, pairs], newest first.
    """
    batch, heads, _, values = shape = state.shape
    after, y = state.new_empty(shape), state.new_empty(batch, 1, heads, values)
    sizes = *shape, k.shape[1], torch.get_num_threads(), _rows(mask), decays_error
    inputs = _contiguous(mask, state, q, k, v, log_decay, beta, p)
    call(library("step", state.dtype).matrix, *sizes, *inputs, after, y)
    return y, after


def stable_titans(
    constants: tuple[float, ...], mask: Tensor | None, w1: Tensor, *tensors: Tensor
) -> list[Tensor]:
    """Return the weights, velocity, anchor and output. `Titans` in step.cpp lists the arguments."""
    weights = tensors[0]
    results = [weights.new_empty(weights.shape) for _ in range(3)]
    results.append(weights.new_empty(len(weights), 1, *w1.shape[:2]))
    sizes = len(weights), *w1.shape, torch.get_num_threads(), _rows(mask)
    inputs = _contiguous(mask, w1, *tensors)
    call(library("step", w1.dtype).stable_titans, *sizes, _doubles(constants), *inputs, *results)
    return results


@cache
def _doubles(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _rows(mask: Tensor | None) -> int:
    return 1 if mask is None else mask.shape[0]


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]
