"""The queries' path. It never feeds the state, so each chunk has a program of its own."""

# mypy: allow-untyped-defs

import triton.language as tl

from proteus.ops.stable_titans_triton.tiles import (
    D_ACTIVE_READ,
    D_DELTA_READ,
    D_Q_HIDDEN,
    DELTA_ACTIVE,
    HIDDEN,
    READ,
    activate,
    add_dot,
    block,
    dot,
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
    initial, openings = locate_head(Initial, Openings, heads, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    at_kept, at_steps, at_carried = read_shares(Shares + shares, C)
    kept, carried = tl.load(at_kept)[None, :], tl.load(at_carried)[None, :]
    q, steps = tl.load(Q + start + rows), tl.load(at_steps)
    scores = steps * dot(tl.load(Keys + start + rows), tl.trans(q), DOT)
    output, overlap = q, tl.zeros_like(steps)
    for top in range(0, D, TILE):
        tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        active, slope = activate(tl.load(by_unit + HIDDEN * D * C + plane), scales)
        q_hidden = dot(slope * tl.load(by_unit + DELTA_ACTIVE * D * C + plane), scores, DOT)
        q_hidden += (1 - kept) * dot(tl.load(initial + tile), tl.trans(q), DOT)
        q_hidden += kept * dot(tl.load(state + tile), tl.trans(q), DOT)
        q_hidden += carried * dot(tl.load(state + D * K + tile), tl.trans(q), DOT)
        read, _slope = activate(q_hidden, scales)
        overlap = add_dot(overlap, tl.trans(active), read, DOT)
        output = add_dot(output, tl.trans(read * kept), tl.load(state + 2 * D * K + tile), DOT)
        output = add_dot(output, tl.trans(read * carried), tl.load(state + 3 * D * K + tile), DOT)
    delta_y = tl.load(DeltaY + slot * C * K + block(C, K))
    tl.store(Output + start + rows, add_dot(output, tl.trans(steps * overlap), delta_y, DOT))


@kernel
def read_backward(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DOutput, DByUnit, DDeltaY, DQ, DKeys, DShares,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Find q's gradient, and the reads' part of all others. That of the state stays in factors."""
    n = tl.program_id(1)
    initial, openings = locate_head(Initial, Openings, heads, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    d_by_unit, own = DByUnit + slot * 6 * D * C, slot * C * K + block(C, K)
    at_kept, at_steps, at_carried = read_shares(Shares + shares, C)
    kept, carried = tl.load(at_kept)[None, :], tl.load(at_carried)[None, :]
    q, d_output, steps = (
        tl.load(Q + start + rows),
        tl.load(DOutput + start + rows),
        tl.load(at_steps),
    )
    kq = dot(tl.load(Keys + start + rows), tl.trans(q), DOT)
    met = dot(tl.load(DeltaY + own), tl.trans(d_output), DOT)
    scores, d_overlap = steps * kq, steps * met
    d_kept, d_carried = tl.zeros((TILE, C), q.dtype), tl.zeros((TILE, C), q.dtype)
    for top in range(0, D, TILE):
        tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        active, slope = activate(tl.load(by_unit + HIDDEN * D * C + plane), scales)
        q_hidden = dot(slope * tl.load(by_unit + DELTA_ACTIVE * D * C + plane), scores, DOT)
        w0 = tl.load(initial + tile)
        q_hidden = add_dot(q_hidden, w0, tl.trans(q), DOT)
        by_w1 = dot(tl.load(state + tile) - w0, tl.trans(q), DOT)
        by_z1 = dot(tl.load(state + D * K + tile), tl.trans(q), DOT)
        read, q_slope = activate(q_hidden + kept * by_w1 + carried * by_z1, scales)
        by_w2 = dot(tl.load(state + 2 * D * K + tile), tl.trans(d_output), DOT)
        by_z2 = dot(tl.load(state + 3 * D * K + tile), tl.trans(d_output), DOT)
        d_q_hidden = q_slope * add_dot(kept * by_w2 + carried * by_z2, active, d_overlap, DOT)
        d_kept += read * by_w2 + d_q_hidden * by_w1
        d_carried += read * by_z2 + d_q_hidden * by_z1
        tl.store(d_by_unit + READ * D * C + plane, read)
        tl.store(d_by_unit + D_Q_HIDDEN * D * C + plane, d_q_hidden)
        tl.store(d_by_unit + D_ACTIVE_READ * D * C + plane, dot(read, tl.trans(d_overlap), DOT))
        tl.store(d_by_unit + D_DELTA_READ * D * C + plane, dot(d_q_hidden, tl.trans(scores), DOT))
    to_kept, to_steps, to_carried = read_shares(DShares + shares, C)
    tl.store(to_kept, tl.sum(d_kept, 0))
    tl.store(to_carried, tl.sum(d_carried, 0))

    # The sums over units have a loop of their own, to save registers.
    tl.debug_barrier()  # a thread loads what others have stored
    d_q, overlap, d_scores = d_output, tl.zeros_like(steps), tl.zeros_like(steps)
    for top in range(0, D, TILE):
        tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        active, slope = activate(tl.load(by_unit + HIDDEN * D * C + plane), scales)
        overlap = add_dot(overlap, tl.trans(active), tl.load(d_by_unit + READ * D * C + plane), DOT)
        delta = slope * tl.load(by_unit + DELTA_ACTIVE * D * C + plane)
        d_q_hidden = tl.load(d_by_unit + D_Q_HIDDEN * D * C + plane)
        d_scores = add_dot(d_scores, tl.trans(delta), d_q_hidden, DOT)
        d_q = add_dot(d_q, tl.trans(d_q_hidden * (1 - kept)), tl.load(initial + tile), DOT)
        d_q = add_dot(d_q, tl.trans(d_q_hidden * kept), tl.load(state + tile), DOT)
        d_q = add_dot(d_q, tl.trans(d_q_hidden * carried), tl.load(state + D * K + tile), DOT)
    d_kq = steps * d_scores
    tl.store(to_steps, overlap * met + d_scores * kq)
    tl.store(DQ + start + rows, add_dot(d_q, tl.trans(d_kq), tl.load(Keys + start + rows), DOT))
    tl.store(DKeys + start + rows, dot(d_kq, tl.load(Q + start + rows), DOT))
    tl.store(DDeltaY + own, dot(steps * overlap, tl.load(DOutput + start + rows), DOT))
