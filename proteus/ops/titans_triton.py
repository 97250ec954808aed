"""The two passes of `titans_fused`, in Triton.

One program runs one head. Its state, 256 KB at the paper's shapes, is more than a multiprocessor
holds, so it stays in global memory and passes through in tiles of units. Locked tiles are skipped.
Activations are [token, unit or coordinate].
"""

# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from proteus.ops.titans_fused import Problem
from proteus.ops.titans_piece import NORM_EPS

TILE = 32  # units
SPAN = 32  # chunks between the states that are kept for the backward pass
LAUNCH = {"num_warps": 8, "num_stages": 1}  # a load must not run ahead of the chunk that stores it
EPS = tl.constexpr(NORM_EPS)


def padded(width: int) -> int:
    return max(TILE, triton.next_power_of_2(width))


def forward(problem: Problem, state: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
    read, firsts = torch.empty_like(problem.q), range(0, problem.chunks, SPAN)
    saved = state.new_empty(len(firsts), *state.shape) if keep else None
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
    return {"K": width, "D": units, "C": chunk, "TILE": TILE, "DOT": "ieee" if exact else "tf32"}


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


@triton.jit
def _dot(a, b, DOT: tl.constexpr):
    return tl.dot(a, b, input_precision=DOT, out_dtype=a.dtype)


@triton.jit
def _slope(x):
    gate = tl.sigmoid(x)
    return gate * (1 + x * (1 - gate))


@triton.jit
def _mean(a, b, width):
    return (tl.sum(a * b, 1) / width)[:, None]


@triton.jit
def _chunk(Openings, heads, chunks, chunk, K: tl.constexpr, D: tl.constexpr, C: tl.constexpr):
    """Return where a chunk's tokens, shares and openings lie, and how many units to visit."""
    sequence = tl.program_id(0).to(tl.int64)
    batch, t = sequence // heads, tl.arange(0, C)
    tokens = (((batch * chunks + chunk) * C + t[:, None]) * heads + sequence % heads) * K
    openings, unit = Openings + batch * D, tl.arange(0, D)
    visited = tl.max(tl.where(tl.load(openings + unit) < (chunk + 1) * C, unit + 1, 0), 0)
    shares = (sequence * chunks + chunk) * (2 * C + 4) * C
    return tokens + tl.arange(0, K)[None, :], shares, openings, visited


@triton.jit
def _rows(shares, C: tl.constexpr):
    """Return steps [t, s], the columns carried, to_weights and to_velocity, and two numbers."""
    t = tl.arange(0, C)[:, None]
    steps = tl.load(shares + C * C + tl.arange(0, C)[None, :] * C + t)
    rows = shares + 2 * C * C
    carry, coast = tl.load(rows + C - 1), tl.load(rows + 3 * C)
    return steps, tl.load(rows + t), tl.load(rows + C + t), tl.load(rows + 2 * C + t), carry, coast


@triton.jit
def _tile(openings, top, chunk, K: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr):
    """Return where a tile's units lie in a layer, the token at which each opens, and their mask."""
    unit = top + tl.arange(0, TILE)
    opens_at = tl.minimum(tl.maximum(tl.load(openings + unit) - chunk * C, 0), C).to(tl.int32)
    mask = tl.arange(0, C)[:, None] >= opens_at[None, :]
    return unit[:, None] * K + tl.arange(0, K)[None, :], opens_at, mask


@triton.jit
def _kept(shares, opens_at, C: tl.constexpr):
    """Return what is left of each unit's weights at each token, and at the last."""
    row, is_open = shares + opens_at * C, opens_at < C
    kept = tl.load(row[None, :] + tl.arange(0, C)[:, None], is_open[None, :], other=1.0)
    return kept, tl.load(row + C - 1, is_open, other=1.0)[:, None]


@triton.jit
def _inner_error(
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
    """Run the keys through the memory, and return the loss's way back through the norm."""
    y = tl.zeros_like(k)
    for top in range(0, visited, TILE):
        units, _, mask = _tile(openings, top, chunk, K, C, TILE)
        hidden = _dot(k, tl.trans(tl.load(state + units)), DOT)
        active = tl.where(mask, hidden * tl.sigmoid(hidden), 0.0)
        y += _dot(active, tl.load(state + 2 * D * K + units), DOT)
    scale = 1 / tl.sqrt(_mean(y, y, width) + tl.full((1, 1), EPS, y.dtype))
    normed = y * scale
    error = k + normed - v
    along = _mean(error, normed, width)
    return scale, normed, error, along, scale * (error - normed * along)


@triton.jit(do_not_specialize=["chunks", "first", "count"])
def forward_kernel(
    Q,
    Keys,
    V,
    Shares,
    Openings,
    State,
    Out,
    heads,
    chunks,
    first,
    count,
    width,
    K: tl.constexpr,
    D: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    DOT: tl.constexpr,
    READS: tl.constexpr,
):
    """`Out` gets the reads, or without READS the open part of the state before each chunk."""
    sequence = tl.program_id(0).to(tl.int64)
    state = State + sequence * 4 * D * K
    for n in range(count):
        chunk = first + n
        tokens, offset, openings, visited = _chunk(Openings, heads, chunks, chunk, K, D, C)
        q, k, v = tl.load(Q + tokens), tl.load(Keys + tokens), tl.load(V + tokens)
        steps, carried, to_weights, to_velocity, carry, coast = _rows(Shares + offset, C)
        _, _, _, _, delta_y = _inner_error(
            state, openings, visited, chunk, k, v, width, K, D, C, TILE, DOT
        )
        scores = steps * _dot(q, tl.trans(k), DOT)
        read, overlap = tl.zeros_like(q), tl.zeros_like(steps)
        for top in range(0, visited, TILE):
            units, opens_at, mask = _tile(openings, top, chunk, K, C, TILE)
            kept, keep = _kept(Shares + offset, opens_at, C)
            here = state + units
            w1, z1 = tl.load(here), tl.load(here + D * K)
            w2, z2 = tl.load(here + 2 * D * K), tl.load(here + 3 * D * K)
            hidden = _dot(k, tl.trans(w1), DOT)
            active = tl.where(mask, hidden * tl.sigmoid(hidden), 0.0)
            delta_hidden = tl.where(mask, _slope(hidden) * _dot(delta_y, tl.trans(w2), DOT), 0.0)
            if READS:
                q_hidden = kept * _dot(q, tl.trans(w1), DOT) + carried * _dot(q, tl.trans(z1), DOT)
                q_hidden += _dot(scores, delta_hidden, DOT)
                q_active = tl.where(mask, q_hidden * tl.sigmoid(q_hidden), 0.0)
                read += _dot(q_active * kept, w2, DOT) + _dot(q_active * carried, z2, DOT)
                overlap += _dot(q_active, tl.trans(active), DOT)
            else:
                before = Out + (n * tl.num_programs(0) + sequence) * 4 * D * K + units
                tl.store(before, w1)
                tl.store(before + D * K, z1)
                tl.store(before + 2 * D * K, w2)
                tl.store(before + 3 * D * K, z2)
            by_unit1, by_unit2 = tl.trans(delta_hidden), tl.trans(active)
            tl.debug_barrier()  # every thread has its copy of what is about to be overwritten
            tl.store(here, keep * w1 + carry * z1 + _dot(by_unit1, k * to_weights, DOT))
            tl.store(here + D * K, coast * z1 + _dot(by_unit1, k * to_velocity, DOT))
            tl.store(
                here + 2 * D * K, keep * w2 + carry * z2 + _dot(by_unit2, delta_y * to_weights, DOT)
            )
            tl.store(here + 3 * D * K, coast * z2 + _dot(by_unit2, delta_y * to_velocity, DOT))
        if READS:
            tl.store(Out + tokens, read + _dot(steps * overlap, delta_y, DOT))
        tl.debug_barrier()


@triton.jit(do_not_specialize=["chunks", "first", "count"])
def backward_kernel(
    Q,
    Keys,
    V,
    Shares,
    Openings,
    DState,
    States,
    DRead,
    DQ,
    DKeys,
    DV,
    DShares,
    heads,
    chunks,
    first,
    count,
    width,
    K: tl.constexpr,
    D: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    DOT: tl.constexpr,
):
    """Turns `DState` from the gradient of the state after the span into that of the one before."""
    sequence = tl.program_id(0).to(tl.int64)
    d_state, t = DState + sequence * 4 * D * K, tl.arange(0, C)
    is_last = t[:, None] == C - 1
    for back in range(count):
        chunk = first + count - 1 - back
        state = States + ((count - 1 - back) * tl.num_programs(0) + sequence) * 4 * D * K
        tokens, offset, openings, visited = _chunk(Openings, heads, chunks, chunk, K, D, C)
        q, k, v = tl.load(Q + tokens), tl.load(Keys + tokens), tl.load(V + tokens)
        d_read = tl.load(DRead + tokens)
        steps, carried, to_weights, to_velocity, carry, coast = _rows(Shares + offset, C)
        scale, normed, error, along, delta_y = _inner_error(
            state, openings, visited, chunk, k, v, width, K, D, C, TILE, DOT
        )
        qk, d_met = _dot(q, tl.trans(k), DOT), _dot(d_read, tl.trans(delta_y), DOT)
        scores, d_overlap = steps * qk, steps * d_met
        d_q, d_k, d_delta_y = tl.zeros_like(q), tl.zeros_like(q), tl.zeros_like(q)
        overlap, d_scores, d_kept = tl.zeros_like(qk), tl.zeros_like(qk), tl.zeros_like(qk)
        d_carried, d_coast = tl.zeros_like(carried), tl.zeros_like(carried)
        d_to_weights, d_to_velocity = tl.zeros_like(carried), tl.zeros_like(carried)

        for top in range(0, visited, TILE):
            units, opens_at, mask = _tile(openings, top, chunk, K, C, TILE)
            kept, keep = _kept(Shares + offset, opens_at, C)
            here, d_here = state + units, d_state + units
            w1, z1 = tl.load(here), tl.load(here + D * K)
            w2, z2 = tl.load(here + 2 * D * K), tl.load(here + 3 * D * K)
            hidden, delta_active = _dot(k, tl.trans(w1), DOT), _dot(delta_y, tl.trans(w2), DOT)
            gate, slope = tl.sigmoid(hidden), tl.where(mask, _slope(hidden), 0.0)
            active, delta_hidden = tl.where(mask, hidden * gate, 0.0), slope * delta_active
            q_weights, q_velocity = _dot(q, tl.trans(w1), DOT), _dot(q, tl.trans(z1), DOT)
            q_hidden = kept * q_weights + carried * q_velocity + _dot(scores, delta_hidden, DOT)
            q_active = tl.where(mask, q_hidden * tl.sigmoid(q_hidden), 0.0)

            # The read.
            of_weights, of_velocity = (
                _dot(d_read, tl.trans(w2), DOT),
                _dot(d_read, tl.trans(z2), DOT),
            )
            d_q_active = kept * of_weights + carried * of_velocity + _dot(d_overlap, active, DOT)
            d_q_hidden = tl.where(mask, _slope(q_hidden) * d_q_active, 0.0)
            overlap += _dot(q_active, tl.trans(active), DOT)
            d_scores += _dot(d_q_hidden, tl.trans(delta_hidden), DOT)
            d_q += _dot(d_q_hidden * kept, w1, DOT) + _dot(d_q_hidden * carried, z1, DOT)
            d_carried += tl.sum(q_active * of_velocity + d_q_hidden * q_velocity, 1)[:, None]
            d_active = _dot(tl.trans(d_overlap), q_active, DOT)
            d_delta_hidden = _dot(tl.trans(scores), d_q_hidden, DOT)

            # The update.
            d_w1, d_z1 = tl.load(d_here), tl.load(d_here + D * K)
            d_w2, d_z2 = tl.load(d_here + 2 * D * K), tl.load(d_here + 3 * D * K)
            met_w1, met_z1 = _dot(k, tl.trans(d_w1), DOT), _dot(k, tl.trans(d_z1), DOT)
            met_w2, met_z2 = _dot(delta_y, tl.trans(d_w2), DOT), _dot(delta_y, tl.trans(d_z2), DOT)
            d_delta_hidden += to_weights * met_w1 + to_velocity * met_z1
            d_active += to_weights * met_w2 + to_velocity * met_z2
            d_to_weights += tl.sum(delta_hidden * met_w1 + active * met_w2, 1)[:, None]
            d_to_velocity += tl.sum(delta_hidden * met_z1 + active * met_z2, 1)[:, None]
            d_k += _dot(delta_hidden * to_weights, d_w1, DOT) + _dot(
                delta_hidden * to_velocity, d_z1, DOT
            )
            d_delta_y += _dot(active * to_weights, d_w2, DOT) + _dot(
                active * to_velocity, d_z2, DOT
            )
            d_carried += tl.where(is_last, tl.sum(d_w1 * z1 + d_w2 * z2), 0.0)
            d_coast += tl.where(t[:, None] == 0, tl.sum(d_z1 * z1 + d_z2 * z2), 0.0)
            d_keep = tl.where(is_last, tl.sum(d_w1 * w1 + d_w2 * w2, 1)[None, :], 0.0)
            d_by_unit = d_keep + q_active * of_weights + d_q_hidden * q_weights
            d_kept += _dot(d_by_unit, (opens_at[:, None] == t[None, :]).to(qk.dtype), DOT)

            # The inner gradient, but for its way through the norm, which needs every tile.
            d_delta_active = slope * d_delta_hidden
            curvature = tl.where(mask, gate * (1 - gate) * (2 + hidden * (1 - 2 * gate)), 0.0)
            d_hidden = slope * d_active + curvature * d_delta_hidden * delta_active
            d_delta_y += _dot(d_delta_active, w2, DOT)
            d_k += _dot(d_hidden, w1, DOT)
            by_w1 = _dot(tl.trans(d_q_hidden * kept), q, DOT) + _dot(tl.trans(d_hidden), k, DOT)
            by_z1 = _dot(tl.trans(d_q_hidden * carried), q, DOT)
            by_w2 = _dot(tl.trans(q_active * kept), d_read, DOT) + _dot(
                tl.trans(d_delta_active), delta_y, DOT
            )
            by_z2 = _dot(tl.trans(q_active * carried), d_read, DOT)
            tl.debug_barrier()
            tl.store(d_here, keep * d_w1 + by_w1)
            tl.store(d_here + D * K, carry * d_w1 + coast * d_z1 + by_z1)
            tl.store(d_here + 2 * D * K, keep * d_w2 + by_w2)
            tl.store(d_here + 3 * D * K, carry * d_w2 + coast * d_z2 + by_z2)

        d_delta_y += _dot(tl.trans(steps * overlap), d_read, DOT)
        d_along = _mean(d_delta_y, normed, width)
        d_error = scale * (d_delta_y - normed * d_along)
        d_normed = d_error - scale * (d_delta_y * along + error * d_along)
        d_y = scale * (
            d_normed - normed * (_mean(d_normed, normed, width) + _mean(d_delta_y, delta_y, width))
        )
        tl.debug_barrier()
        for top in range(0, visited, TILE):
            units, _, mask = _tile(openings, top, chunk, K, C, TILE)
            w1, w2 = tl.load(state + units), tl.load(state + 2 * D * K + units)
            hidden = _dot(k, tl.trans(w1), DOT)
            active = tl.where(mask, hidden * tl.sigmoid(hidden), 0.0)
            d_hidden = tl.where(mask, _slope(hidden) * _dot(d_y, tl.trans(w2), DOT), 0.0)
            d_k += _dot(d_hidden, w1, DOT)
            d_w1 = tl.load(d_state + units) + _dot(tl.trans(d_hidden), k, DOT)
            d_w2 = tl.load(d_state + 2 * D * K + units) + _dot(tl.trans(active), d_y, DOT)
            tl.debug_barrier()
            tl.store(d_state + units, d_w1)
            tl.store(d_state + 2 * D * K + units, d_w2)

        d_qk = steps * d_scores
        tl.store(DQ + tokens, d_q + _dot(d_qk, k, DOT))
        tl.store(DKeys + tokens, d_k + d_error + _dot(tl.trans(d_qk), q, DOT))
        tl.store(DV + tokens, -d_error)
        turned, rows = (
            DShares + offset + t[None, :] * C + t[:, None],
            DShares + offset + 2 * C * C + t[:, None],
        )
        tl.store(turned, d_kept)
        tl.store(turned + C * C, overlap * d_met + qk * d_scores)
        tl.store(rows, d_carried)
        tl.store(rows + C, d_to_weights)
        tl.store(rows + 2 * C, d_to_velocity)
        tl.store(rows + 3 * C, d_coast)
        tl.debug_barrier()
