"""Decoding on a CPU, through step.cpp. Inputs have one token: [B, 1, ...].

Dispatch overhead dominates a small model's decode step, so each function fuses several torch ops.
"""

from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from proteus.ops.cpp import call, library

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_unobserved() -> bool:
    """Whether no gradient, compiler or tracer needs to see torch's own operations."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or is_in_torch_dispatch_mode()
    )


def takes(x: Tensor, *others: Tensor) -> bool:
    """Whether `rms_norm`, `linear`, `convolve` and `activate` can take the token `x` and these."""
    if not (is_unobserved() and x.ndim > 2 and x.shape[1] == 1):
        return False
    for each in (x, *others):
        is_plain = type(each) in PLAIN_TYPES and each.is_cpu and each.dtype == torch.float32
        if not (is_plain and each.is_contiguous() and each.numel()):
            return False
    return not torch.is_autocast_enabled("cpu") and _compiles()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y, width = torch.empty_like(x), x.shape[-1]
    call(
        library("step", x.dtype).rms_norm, x.numel() // width, width, _doubles((eps,)), x, weight, y
    )
    return y


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [1, 1, width], weight [outputs, width] -> [1, 1, outputs]."""
    outputs, width = weight.shape
    y = x.new_empty((1, 1, outputs))
    call(library("step", x.dtype).linear, outputs, width, x, weight, y)
    return y


def convolve(x: Tensor, past: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """x [B, 1, C], past [B, size - 1, C], weight [C, 1, size] -> the output and the next `past`."""
    y, after = torch.empty_like(x), torch.empty_like(past)
    call(library("step", x.dtype).convolve, *past.shape, x, past, weight, y, after)
    return y, after


def activate(qkv: Tensor, heads: int, key_dim: int, eps: float) -> list[Tensor]:
    """Apply SiLU to [B, 1, H * (2K + V)], and split it into q and k of length 1, and v."""
    batch, value_dim = qkv.shape[0], qkv.shape[2] // heads - 2 * key_dim
    parts = [qkv.new_empty((batch, 1, heads, dim)) for dim in (key_dim, key_dim, value_dim)]
    sizes = batch, heads, key_dim, value_dim
    call(library("step", qkv.dtype).activate, *sizes, _doubles((eps,)), qkv, *parts)
    return parts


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


def titans(
    constants: tuple[float, ...], mask: Tensor | None, w1: Tensor, *tensors: Tensor
) -> list[Tensor]:
    """Return the output, weights and velocity. `Titans` in step.cpp lists the arguments."""
    weights = tensors[0]
    shapes = (weights.shape[0], 1, *w1.shape[:2]), weights.shape, weights.shape
    results = [weights.new_empty(shape) for shape in shapes]
    sizes = weights.shape[0], *w1.shape, torch.get_num_threads(), _rows(mask)
    inputs = _contiguous(mask, w1, *tensors)
    call(library("step", w1.dtype).titans, *sizes, _doubles(constants), *inputs, *results)
    return results


@cache
def _compiles() -> bool:
    try:
        library("step", torch.float32)
    except (OSError, RuntimeError):
        return False
    return True


@cache
def _doubles(values: tuple[float, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _rows(mask: Tensor | None) -> int:
    return 1 if mask is None else mask.shape[0]


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]
