"""Matrices stored as a tensor core holds them, and products that leave them in their registers.

A warp holds 16 rows by 8 columns of a product as a fragment: thread 4 g + t has rows g and g + 8 of
columns 2 t and 2 t + 1. Stored thread after thread, fragments load straight into place. From rows,
they would pass through shared memory, between two barriers. The reshapes here only rename
registers, and the results do not depend on how the compiler lays them out.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor


def to_fragments(x: Tensor) -> Tensor:
    """Reorder matrices [..., D, N] as `load_tile` reads them. The shape stays."""
    parts = x.reshape(-1, x.shape[-2] // 16, 2, 8, x.shape[-1] // 8, 4, 2)
    return parts.permute(0, 4, 1, 3, 5, 2, 6).reshape(x.shape)


def from_fragments(x: Tensor) -> Tensor:
    parts = x.reshape(-1, x.shape[-1] // 8, x.shape[-2] // 16, 8, 4, 2, 2)
    return parts.permute(0, 2, 5, 3, 1, 4, 6).reshape(x.shape)


@triton.jit
def load_tile(planes, plane, top, D: tl.constexpr, TILE: tl.constexpr, N: tl.constexpr):
    """Return TILE rows, from `top` on, of one of several matrices [D, N]."""
    x = tl.load(planes + plane * D * N + top * 8 + _panels(D, TILE, N))
    return x.reshape(N // 8, TILE // 16, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(TILE, N)


@triton.jit
def store_tile(planes, plane, top, D: tl.constexpr, x):
    TILE: tl.constexpr = x.shape[0]
    N: tl.constexpr = x.shape[1]
    x = x.reshape(TILE // 16, 2, 8, N // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    tl.store(planes + plane * D * N + top * 8 + _panels(D, TILE, N), x.reshape(N // 8, TILE * 8))


@triton.jit
def dot(a, b, DOT: tl.constexpr):
    """Return a @ b. A left operand's thread has columns t and t + 4, so the sum is reordered."""
    a, b = _evens_first(a), tl.trans(_evens_first(tl.trans(b)))
    return tl.dot(a, b, input_precision=DOT, out_dtype=a.dtype)


@triton.jit
def no_sums(like, TILE: tl.constexpr):
    return tl.zeros((TILE // 16, like.shape[0], like.shape[1]), like.dtype)


@triton.jit
def add_across(sums, a, b, DOT: tl.constexpr):
    """Add aᵀ @ b to `sums`, of which each warp has its own, for its 16 rows of a and b."""
    a = a.reshape(sums.shape[0], 16, a.shape[1]).permute(0, 2, 1)
    b = b.reshape(sums.shape[0], 16, b.shape[1])
    return tl.dot(a, b, sums, input_precision=DOT, out_dtype=a.dtype)


@triton.jit
def _panels(D: tl.constexpr, TILE: tl.constexpr, N: tl.constexpr):
    return tl.arange(0, N // 8)[:, None] * D * 8 + tl.arange(0, TILE * 8)[None, :]


@triton.jit
def _evens_first(x):
    pairs = x.reshape(x.shape[0], x.shape[1] // 8, 4, 2)
    return pairs.permute(0, 1, 3, 2).reshape(x.shape[0], x.shape[1])
