"""Chunk and tile helpers for all of the kernels.

Weights are [unit, coordinate], activations [unit, token], and the tokens' vectors [token,
coordinate]. Units come first because a tensor core's instruction on Hopper takes 64 rows.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

# The planes of a state.
W1, Z1, W2, Z2 = map(tl.constexpr, range(4))
# Those of `ByUnit`: w1 k, and w2 delta_y.
HIDDEN, DELTA_ACTIVE = map(tl.constexpr, range(2))
# Those of `DByUnit`. The queries' kernel fills the first four, and the keys' the last two.
READ, D_Q_HIDDEN, D_ACTIVE_READ, D_DELTA_READ, D_DELTA, D_HIDDEN = map(tl.constexpr, range(6))

kernel = triton.jit(do_not_specialize=["heads", "chunks", "first", "count"])


@triton.jit
def block(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def locate_head(Initial, Openings, heads, end, K: tl.constexpr, D: tl.constexpr):
    """Return a head's W₀ and openings, and how many units to visit for the tokens before `end`."""
    sequence, unit = tl.program_id(0).to(tl.int64), tl.arange(0, D)
    openings = Openings + sequence // heads * D
    visited = tl.max(tl.where(tl.load(openings + unit) < end, unit + 1, 0), 0)
    return Initial + sequence % heads * D * K, openings, visited


@triton.jit
def locate_chunk(heads, chunks, first, n, K: tl.constexpr, C: tl.constexpr):
    """Return the span's chunk n: its slot in the workspace, and where its tokens and shares lie."""
    sequence = tl.program_id(0).to(tl.int64)
    slot = tl.num_programs(0).to(tl.int64) * n + sequence
    token = (sequence // heads * chunks + first + n) * C
    rows = tl.arange(0, C)[:, None] * heads * K + tl.arange(0, K)[None, :]
    shares = (sequence * chunks + first + n) * (C + 5) * C
    return slot, (token * heads + sequence % heads) * K, rows, shares


@triton.jit
def read_shares(shares, C: tl.constexpr):
    """Return the pointers to kept [t], steps [s, t] and carried [t]."""
    t = tl.arange(0, C)
    return shares + t, shares + C + block(C, C), shares + (C + 1) * C + t


@triton.jit
def write_shares(shares, C: tl.constexpr):
    """Return the pointers to to_w [s] and to_z [s], and to the numbers keep, carry and coast."""
    to_w = shares + (C + 2) * C
    s = tl.arange(0, C)
    return to_w + s, to_w + C + s, shares + C - 1, to_w - 1, to_w + 2 * C


@triton.jit
def unit_scales(openings, Constants, top, chunk, C: tl.constexpr, TILE: tl.constexpr):
    """Return what multiplies each activation of a tile: zero while its unit is locked."""
    opens_at = tl.load(openings + top + tl.arange(0, TILE)[:, None]).to(tl.int32)
    return tl.where(chunk * C + tl.arange(0, C)[None, :] >= opens_at, tl.load(Constants), 0.0)


@triton.jit
def activate(hidden, scales):
    """Return the activations and their slopes."""
    gate = tl.sigmoid(hidden)
    return scales * hidden * gate, scales * gate * (1 + hidden * (1 - gate))


@triton.jit
def bend(hidden, scales):
    """Return the activations' second derivatives."""
    gate = tl.sigmoid(hidden)
    return scales * gate * (1 - gate) * (2 + hidden * (1 - 2 * gate))
