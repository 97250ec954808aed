"""Decoding on a CPU, through step.cpp. Inputs have one token: [B, 1, ...].

Dispatch overhead dominates a small model's decode step, so each function fuses several torch ops,
and looks at each tensor once. It raises `Unfit` for any that its kernel could not read as it is.
The caller then takes the general path, which converts the tensor or explains what is wrong.
"""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from proteus.ops.cpp import library

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# With at most this many multiply-adds, a matrix library's set-up takes longer than the product.
SMALL = 2**16


class Unfit(Exception):
    """An argument is not what the kernel takes."""


def is_traced() -> bool:
    """Whether a compiler or tracer needs to see torch's own operations."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or is_in_torch_dispatch_mode()
    )


def is_unobserved() -> bool:
    """Whether a kernel with no derivative may take the place of torch's operations."""
    return not (torch.is_grad_enabled() or is_traced() or forward_ad._current_level >= 0)


def takes(x: Tensor) -> bool:
    """Whether to try a layer's kernels on `x`: one token in float32, which nothing observes."""
    return (
        is_unobserved()
        and x.is_cpu
        and x.dtype is torch.float32
        and x.ndim > 2
        and x.shape[1] == 1
        and not torch.is_autocast_enabled("cpu")
        and _compiles()
    )


def address(x: Any, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    """Return where `x` is, if it is plain memory on the CPU with this shape and dtype."""
    try:
        is_plain = type(x) in PLAIN_TYPES and x.is_cpu and x.is_contiguous() and not x.is_neg()
        is_fit = is_plain and x.dtype is dtype and x.shape == shape
        if is_fit and ((start := x.data_ptr()) or 0 in shape):
            return start
    except RuntimeError:  # a sparse or nested tensor has no strides or no shape
        pass
    raise Unfit


def run(name: str, *words: int, dtype: torch.dtype = torch.float32) -> None:
    """Call a function of step.cpp with the fields of its struct."""
    getattr(library("step", dtype), name)(struct.pack(f"{len(words)}q", *words))


@cache
def doubles(*values: float) -> tuple[int, ...]:
    """Return the words that C++ reads as these doubles."""
    return struct.unpack(f"{len(values)}q", struct.pack(f"{len(values)}d", *values))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    *rows, width = shape = x.shape
    inputs = address(x, shape), address(weight, (width,))
    y = torch.empty_like(x)
    run("rms_norm", math.prod(rows), width, *doubles(eps), *inputs, y.data_ptr())
    return y


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [1, 1, width], weight [outputs, width] -> [1, 1, outputs]."""
    outputs, width = weight.shape[0], x.shape[-1]
    inputs = address(x, (1, 1, width)), address(weight, (outputs, width))
    y = x.new_empty((1, 1, outputs))
    run("linear", outputs, width, *inputs, y.data_ptr())
    return y


def gates(x: Tensor, each: Sequence[tuple[Any, Any]], first_log: int) -> list[Tensor]:
    """Return sigmoid(weight x + bias) for each pair, and from `first_log` on its logarithm."""
    shape = x.shape
    batch, width = shape[0], shape[-1]
    words, results = [batch, width, len(each), address(x, (batch, 1, width))], []
    for index, (weight, bias) in enumerate(each):
        outputs = _shape(weight, 2)[0]
        if batch * outputs * width > SMALL:
            raise Unfit
        results.append(y := x.new_empty((batch, 1, outputs)))
        inputs = address(weight, (outputs, width)), address(bias, (outputs,))
        words += outputs, index >= first_log, *inputs, y.data_ptr()
    run("gates", *words)
    return results


def convolve(x: Tensor, past: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """x [B, 1, C], past [B, size - 1, C], weight [C, 1, size] -> the output and the next `past`."""
    batch, channels, size = x.shape[0], x.shape[-1], weight.shape[-1]
    inputs = (
        address(x, (batch, 1, channels)),
        address(past, (batch, size - 1, channels)),
        address(weight, (channels, 1, size)),
    )
    y, after = torch.empty_like(x), torch.empty_like(past)
    run("convolve", batch, size - 1, channels, *inputs, y.data_ptr(), after.data_ptr())
    return y, after


def activate(qkv: Tensor, heads: int, keys: int, values: int, eps: float) -> list[Tensor]:
    """Apply SiLU to [B, 1, H * (2K + V)], and split it into q and k of length 1, and v."""
    batch = qkv.shape[0]
    start = address(qkv, (batch, 1, heads * (2 * keys + values)))
    parts = [qkv.new_empty((batch, 1, heads, dim)) for dim in (keys, keys, values)]
    run("activate", batch, heads, keys, values, *doubles(eps), start, *map(Tensor.data_ptr, parts))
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
    *,
    decays_error: bool = False,
    decays_keys: bool = False,
    past: tuple[Tensor, Tensor] | None = None,
) -> Any:
    """S = a S + Σ beta k (v - Sᵀp)ᵀ and y = Sᵀq. Return y, S and, if it was given, the next `past`.

    Args:
        decays_error: whether the error is v - (a S)ᵀp.
        decays_keys: whether `log_decay` is [B, 1, H, K].
        past: earlier keys and values to write again, as [B, pairs - 1, H, K or V], oldest first.
            `beta` is then [B, 1, H, pairs], newest first.
    """
    batch, heads, keys, values = shape = _shape(state, 4)
    dtype, gate = state.dtype, (batch, 1, heads)
    key, value = (batch, 1, heads, keys), (batch, 1, heads, values)
    earlier = 0 if past is None else _shape(past[0], 4)[1]
    key_address = address(k, key, dtype)
    inputs = (
        *_mask(mask, batch, keys),
        address(state, shape, dtype),
        address(q, key, dtype),
        key_address,
        address(v, value, dtype),
        0 if log_decay is None else address(log_decay, key if decays_keys else gate, dtype),
        0 if beta is None else address(beta, (*gate, earlier + 1) if past else gate, dtype),
        0 if p is None else key_address if p is k else address(p, key, dtype),
    )
    window, after = [0] * 4, []
    if past is not None:
        widths = zip(past, (keys, values), strict=True)
        window = [address(x, (batch, earlier, heads, width), dtype) for x, width in widths]
        after = [torch.empty_like(x) for x in past]
        window += map(Tensor.data_ptr, after)
    y, state = torch.empty_like(v), torch.empty_like(state)
    form = earlier, keys if decays_keys else 1, decays_error
    outputs = state.data_ptr(), y.data_ptr()
    run("matrix", *shape, torch.get_num_threads(), *form, *inputs, *outputs, *window, dtype=dtype)
    return y, state, *after


def titans(
    constants: tuple[float, ...],
    chunk: int,
    w1: Tensor,
    state: Sequence[Tensor],
    mask: Tensor | None,
    qkv: Sequence[Tensor],
    gates: Sequence[Tensor],
) -> list[Tensor]:
    """Return the output, weights, velocity and offset. `Titans` in step.cpp lists the arguments."""
    weights, velocity, anchor, offset = state
    batch, heads, _, dim, units = _shape(weights, 5)
    dtype, layers = weights.dtype, (batch, heads, 2, dim, units)
    vector, gate = (batch, 1, heads, dim), (batch, 1, heads)
    inputs = (
        *_mask(mask, batch, units),
        address(w1, (heads, dim, units), dtype),
        *[address(x, layers, dtype) for x in (weights, velocity, anchor)],
        address(offset, (batch,), torch.long),
        *[address(x, vector, dtype) for x in qkv],
        *[address(x, gate, dtype) for x in gates],
    )
    results = [torch.empty_like(x) for x in (qkv[0], weights, velocity, offset)]
    sizes = batch, heads, dim, units, torch.get_num_threads(), chunk
    outputs = map(Tensor.data_ptr, results)
    run("titans", *sizes, *doubles(*constants), *inputs, *outputs, dtype=dtype)
    return results


@cache
def _compiles() -> bool:
    try:
        library("step", torch.float32)
    except (OSError, RuntimeError):
        return False
    return True


def _shape(x: Any, axes: int) -> torch.Size:
    if type(x) not in PLAIN_TYPES or x.is_nested or len(shape := x.shape) != axes:
        raise Unfit
    return shape


def _mask(mask: Tensor | None, batch: int, width: int) -> tuple[int, int]:
    """Return its rows and its address."""
    if mask is None:
        return 1, 0
    rows = batch if _shape(mask, 3)[0] == batch else 1
    return rows, address(mask, (rows, 1, width), torch.bool)
