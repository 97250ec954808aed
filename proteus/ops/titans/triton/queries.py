"""The queries' path. It never feeds the state, so each chunk has a program of its own."""

# mypy: allow-untyped-defs

import triton.language as tl

from proteus.ops.titans.triton.fragments import (
    add_across,
    dot,
    load_tile,
    no_sums,
    store_tile,
)
from proteus.ops.titans.triton.tiles import (
    D_ACTIVE_READ,
    D_DELTA_READ,
    D_Q_HIDDEN,
    DELTA_ACTIVE,
    HIDDEN,
    READ,
    W1,
    W2,
    Z1,
    Z2,
    activate,
    block,
    kernel,
    locate_chunk,
    locate_head,
    read_shares,
    unit_scales,
)


@kernel
def read(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    Output,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(1)
    initial, openings, visited = locate_head(Initial, Openings, heads, (first + count) * C, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    at_kept, at_steps, at_carried = read_shares(Shares + shares, C)
    kept, carried = tl.load(at_kept)[None, :], tl.load(at_carried)[None, :]
    q, steps = tl.load(Q + start + rows), tl.load(at_steps)
    scores = steps * dot(tl.load(Keys + start + rows), tl.trans(q), DOT)
    sums, overlaps = no_sums(q, TILE), no_sums(steps, TILE)
    for top in range(0, visited, TILE):
        q_hidden = (1 - kept) * dot(load_tile(initial, 0, top, D, TILE, K), tl.trans(q), DOT)
        q_hidden += kept * dot(load_tile(state, W1, top, D, TILE, K), tl.trans(q), DOT)
        q_hidden += carried * dot(load_tile(state, Z1, top, D, TILE, K), tl.trans(q), DOT)
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        active, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
        q_hidden += dot(slope * load_tile(by_unit, DELTA_ACTIVE, top, D, TILE, C), scores, DOT)
        read, _slope = activate(q_hidden, scales)
        overlaps = add_across(overlaps, active, read, DOT)
        sums = add_across(sums, read * kept, load_tile(state, W2, top, D, TILE, K), DOT)
        sums = add_across(sums, read * carried, load_tile(state, Z2, top, D, TILE, K), DOT)
    output = tl.load(Q + start + rows) + tl.sum(sums, 0)
    delta_y = tl.load(DeltaY + slot * C * K + block(C, K))
    output += dot(tl.trans(steps * tl.sum(overlaps, 0)), delta_y, DOT)
    tl.store(Output + start + rows, output)


@kernel
def read_backward(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DOutput, DByUnit, DShares,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Compute the reads' per-unit gradients. The state's gradient is left in factored form."""
    n = tl.program_id(1)
    initial, openings, visited = locate_head(Initial, Openings, heads, (first + count) * C, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    d_by_unit, own = DByUnit + slot * 6 * D * C, slot * C * K + block(C, K)
    at_kept, at_steps, at_carried = read_shares(Shares + shares, C)
    kept, carried = tl.load(at_kept)[None, :], tl.load(at_carried)[None, :]
    q, d_output = tl.load(Q + start + rows), tl.load(DOutput + start + rows)
    steps, kq = tl.load(at_steps), dot(tl.load(Keys + start + rows), tl.trans(q), DOT)
    met = dot(tl.load(DeltaY + own), tl.trans(d_output), DOT)
    scores, d_overlap = steps * kq, steps * met
    d_kept, d_carried = tl.zeros((C,), q.dtype), tl.zeros((C,), q.dtype)
    for top in range(0, visited, TILE):
        q_hidden = dot(load_tile(initial, 0, top, D, TILE, K), tl.trans(q), DOT)
        by_w1 = dot(load_tile(state, W1, top, D, TILE, K), tl.trans(q), DOT) - q_hidden
        by_z1 = dot(load_tile(state, Z1, top, D, TILE, K), tl.trans(q), DOT)
        by_w2 = dot(load_tile(state, W2, top, D, TILE, K), tl.trans(d_output), DOT)
        by_z2 = dot(load_tile(state, Z2, top, D, TILE, K), tl.trans(d_output), DOT)
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        active, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
        q_hidden += dot(slope * load_tile(by_unit, DELTA_ACTIVE, top, D, TILE, C), scores, DOT)
        read, q_slope = activate(q_hidden + kept * by_w1 + carried * by_z1, scales)
        d_q_hidden = q_slope * (kept * by_w2 + carried * by_z2 + dot(active, d_overlap, DOT))
        d_kept += tl.sum(read * by_w2 + d_q_hidden * by_w1, 0)
        d_carried += tl.sum(read * by_z2 + d_q_hidden * by_z1, 0)
        store_tile(d_by_unit, READ, top, D, read)
        store_tile(d_by_unit, D_Q_HIDDEN, top, D, d_q_hidden)
    into_kept, _steps, into_carried = read_shares(DShares + shares, C)
    tl.store(into_kept, d_kept)
    tl.store(into_carried, d_carried)


@kernel
def read_gradients(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DOutput, DByUnit, DDeltaY, DQ, DKeys, DShares,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Finish what `read_backward` began. As one kernel, the two would spill registers."""
    n = tl.program_id(1)
    initial, openings, visited = locate_head(Initial, Openings, heads, (first + count) * C, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    d_by_unit, own = DByUnit + slot * 6 * D * C, slot * C * K + block(C, K)
    at_kept, at_steps, at_carried = read_shares(Shares + shares, C)
    q, k = tl.load(Q + start + rows), tl.load(Keys + start + rows)
    steps, d_output = tl.load(at_steps), tl.load(DOutput + start + rows)
    kq, met = dot(k, tl.trans(q), DOT), dot(tl.load(DeltaY + own), tl.trans(d_output), DOT)
    overlaps, by_scores = no_sums(steps, TILE), no_sums(steps, TILE)
    for top in range(0, visited, TILE):
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        active, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
        read = load_tile(d_by_unit, READ, top, D, TILE, C)
        overlaps = add_across(overlaps, active, read, DOT)
        store_tile(d_by_unit, D_ACTIVE_READ, top, D, dot(read, tl.trans(steps * met), DOT))
        delta = slope * load_tile(by_unit, DELTA_ACTIVE, top, D, TILE, C)
        d_q_hidden = load_tile(d_by_unit, D_Q_HIDDEN, top, D, TILE, C)
        by_scores = add_across(by_scores, delta, d_q_hidden, DOT)
        store_tile(d_by_unit, D_DELTA_READ, top, D, dot(d_q_hidden, tl.trans(steps * kq), DOT))
    overlap, d_scores = tl.sum(overlaps, 0), tl.sum(by_scores, 0)
    d_kq = steps * d_scores
    _kept, into_steps, _carried = read_shares(DShares + shares, C)
    tl.store(into_steps, overlap * met + d_scores * kq)
    tl.store(DKeys + start + rows, dot(d_kq, q, DOT))
    tl.store(DDeltaY + own, dot(steps * overlap, d_output, DOT))
    d_q = d_output + dot(tl.trans(d_kq), k, DOT)
    kept, carried = tl.load(at_kept)[None, :], tl.load(at_carried)[None, :]
    sums = no_sums(q, TILE)
    for top in range(0, visited, TILE):
        d_q_hidden = load_tile(d_by_unit, D_Q_HIDDEN, top, D, TILE, C)
        sums = add_across(
            sums, d_q_hidden * (1 - kept), load_tile(initial, 0, top, D, TILE, K), DOT
        )
        sums = add_across(sums, d_q_hidden * kept, load_tile(state, W1, top, D, TILE, K), DOT)
        sums = add_across(sums, d_q_hidden * carried, load_tile(state, Z1, top, D, TILE, K), DOT)
    tl.store(DQ + start + rows, d_q + tl.sum(sums, 0))
