"""Chunk and tile helpers for the forward and backward kernels."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from proteus.ops.titans.normed.piece import NORM_EPS

EPS = tl.constexpr(NORM_EPS)


@triton.jit
def dot(a, b, DOT: tl.constexpr):
    return tl.dot(a, b, input_precision=DOT, out_dtype=a.dtype)


@triton.jit
def silu_slope(x):
    gate = tl.sigmoid(x)
    return gate * (1 + x * (1 - gate))


@triton.jit
def mean_product(a, b, width):
    return (tl.sum(a * b, 1) / width)[:, None]


@triton.jit
def locate_chunk(Openings, heads, chunks, chunk, K: tl.constexpr, D: tl.constexpr, C: tl.constexpr):
    """Return where a chunk's tokens, shares and openings lie, and how many units to visit."""
    sequence = tl.program_id(0).to(tl.int64)
    batch, t = sequence // heads, tl.arange(0, C)
    tokens = (((batch * chunks + chunk) * C + t[:, None]) * heads + sequence % heads) * K
    openings, unit = Openings + batch * D, tl.arange(0, D)
    visited = tl.max(tl.where(tl.load(openings + unit) < (chunk + 1) * C, unit + 1, 0), 0)
    shares = (sequence * chunks + chunk) * (2 * C + 4) * C
    return tokens + tl.arange(0, K)[None, :], shares, openings, visited


@triton.jit
def load_rows(shares, C: tl.constexpr):
    """Return steps [t, s], the columns carried, to_weights and to_velocity, carry and coast."""
    t = tl.arange(0, C)[:, None]
    steps = tl.load(shares + C * C + tl.arange(0, C)[None, :] * C + t)
    rows = shares + 2 * C * C
    carry, coast = tl.load(rows + C - 1), tl.load(rows + 3 * C)
    return steps, tl.load(rows + t), tl.load(rows + C + t), tl.load(rows + 2 * C + t), carry, coast


@triton.jit
def locate_tile(openings, top, chunk, K: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr):
    """Return where a tile's units lie in a layer, the token at which each opens, and their mask."""
    unit = top + tl.arange(0, TILE)
    opens_at = tl.minimum(tl.maximum(tl.load(openings + unit) - chunk * C, 0), C).to(tl.int32)
    mask = tl.arange(0, C)[:, None] >= opens_at[None, :]
    return unit[:, None] * K + tl.arange(0, K)[None, :], opens_at, mask


@triton.jit
def load_kept(shares, opens_at, C: tl.constexpr):
    """Return each unit's cumulative decay at each token, and at the last."""
    row, is_open = shares + opens_at * C, opens_at < C
    kept = tl.load(row[None, :] + tl.arange(0, C)[:, None], is_open[None, :], other=1.0)
    return kept, tl.load(row + C - 1, is_open, other=1.0)[:, None]


@triton.jit
def inner_error(
    state,
    openings,
    visited,
    chunk,
    k,
    v,
    width,
    K: tl.constexpr,
    D: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    DOT: tl.constexpr,
):
    """Run the keys through the memory, and backpropagate the inner loss through the norm."""
    y = tl.zeros_like(k)
    for top in range(0, visited, TILE):
        units, _, mask = locate_tile(openings, top, chunk, K, C, TILE)
        hidden = dot(k, tl.trans(tl.load(state + units)), DOT)
        active = tl.where(mask, hidden * tl.sigmoid(hidden), 0.0)
        y += dot(active, tl.load(state + 2 * D * K + units), DOT)
    scale = 1 / tl.sqrt(mean_product(y, y, width) + tl.full((1, 1), EPS, y.dtype))
    normed = y * scale
    error = k + normed - v
    along = mean_product(error, normed, width)
    return scale, normed, error, along, scale * (error - normed * along)
