"""The keys' path: the writes to the state, and their gradients."""

# mypy: allow-untyped-defs

import triton.language as tl

from proteus.ops.stable_titans_triton.tiles import (
    D_ACTIVE_READ,
    D_DELTA,
    D_DELTA_READ,
    D_HIDDEN,
    D_Q_HIDDEN,
    DELTA_ACTIVE,
    HIDDEN,
    READ,
    activate,
    add_dot,
    bend,
    block,
    dot,
    kernel,
    locate_chunk,
    locate_head,
    read_shares,
    unit_scales,
    write_shares,
)


@kernel
def write(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Fill the workspace from its first state. Serial."""
    initial, openings = locate_head(Initial, Openings, heads, K, D)
    for n in range(count):
        slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
        before, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
        after = States + (slot + tl.num_programs(0)) * 4 * D * K
        k = tl.load(Keys + start + rows)
        error = k - tl.load(V + start + rows)
        curvature = tl.zeros((TILE, C), k.dtype)
        for top in range(0, D, TILE):
            tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
            hidden = dot(tl.load(before + tile), tl.trans(k), DOT)
            tl.store(by_unit + HIDDEN * D * C + plane, hidden)
            active, slope = activate(
                hidden, unit_scales(openings, Constants, top, first + n, C, TILE)
            )
            w2 = tl.load(before + 2 * D * K + tile)
            curvature += active * active + slope * slope * tl.sum(w2 * w2, 1)[:, None]
            error = add_dot(error, tl.trans(active), w2, DOT)
        bound = tl.load(Constants + 1) + tl.sum(curvature, 0)
        bound += tl.load(Constants + 2) * tl.sum(error * error, 1)
        delta_y = error / bound[:, None]
        tl.store(Bounds + slot * C + tl.arange(0, C), bound)
        tl.store(DeltaY + slot * C * K + block(C, K), delta_y)

        at_w, at_z, at_keep, at_carry, at_coast = write_shares(Shares + shares, C)
        to_w, to_z = tl.load(at_w)[:, None], tl.load(at_z)[:, None]
        keep, carry, coast = tl.load(at_keep), tl.load(at_carry), tl.load(at_coast)
        tl.debug_barrier()  # a thread loads what others have stored
        for top in range(0, D, TILE):
            tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
            hidden = tl.load(by_unit + HIDDEN * D * C + plane)
            active, slope = activate(
                hidden, unit_scales(openings, Constants, top, first + n, C, TILE)
            )
            w2 = tl.load(before + 2 * D * K + tile)
            delta_active = dot(w2, tl.trans(delta_y), DOT)
            tl.store(by_unit + DELTA_ACTIVE * D * C + plane, delta_active)
            z2 = tl.load(before + 3 * D * K + tile)
            w2 = keep * w2 + carry * z2
            tl.store(after + 2 * D * K + tile, w2 + dot(active, delta_y * to_w, DOT))
            tl.store(after + 3 * D * K + tile, coast * z2 + dot(active, delta_y * to_z, DOT))
            delta = slope * delta_active
            w0, z1 = tl.load(initial + tile), tl.load(before + D * K + tile)
            w1 = w0 + keep * (tl.load(before + tile) - w0) + carry * z1
            tl.store(after + tile, w1 + dot(delta, k * to_w, DOT))
            tl.store(after + D * K + tile, coast * z1 + dot(delta, k * to_z, DOT))
        tl.debug_barrier()


@kernel
def write_backward(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DOutput, DByUnit, DDeltaY, DStates, DV,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Fill `DStates` from its last, with what the queries' kernel has left. Serial."""
    _, openings = locate_head(Initial, Openings, heads, K, D)
    for back in range(count):
        n = count - 1 - back
        slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
        state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
        before, d_by_unit = DStates + slot * 4 * D * K, DByUnit + slot * 6 * D * C
        after = DStates + (slot + tl.num_programs(0)) * 4 * D * K
        at_w, at_z, at_keep, at_carry, at_coast = write_shares(Shares + shares, C)
        to_w, to_z = tl.load(at_w), tl.load(at_z)
        k = tl.load(Keys + start + rows)
        d_delta_y = tl.load(DDeltaY + slot * C * K + block(C, K))
        for top in range(0, D, TILE):
            tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
            hidden = tl.load(by_unit + HIDDEN * D * C + plane)
            active, slope = activate(
                hidden, unit_scales(openings, Constants, top, first + n, C, TILE)
            )
            d_delta = tl.load(d_by_unit + D_DELTA_READ * D * C + plane)
            d_delta += to_w[None, :] * dot(tl.load(after + tile), tl.trans(k), DOT)
            d_delta += to_z[None, :] * dot(tl.load(after + D * K + tile), tl.trans(k), DOT)
            tl.store(d_by_unit + D_DELTA * D * C + plane, d_delta)
            w2 = tl.load(state + 2 * D * K + tile)
            d_delta_y = add_dot(d_delta_y, tl.trans(slope * d_delta), w2, DOT)
            d_w2 = tl.load(after + 2 * D * K + tile)
            d_delta_y = add_dot(d_delta_y, tl.trans(active * to_w[None, :]), d_w2, DOT)
            d_z2 = tl.load(after + 3 * D * K + tile)
            d_delta_y = add_dot(d_delta_y, tl.trans(active * to_z[None, :]), d_z2, DOT)
        delta_y = tl.load(DeltaY + slot * C * K + block(C, K))
        bound = tl.load(Bounds + slot * C + tl.arange(0, C))
        along = tl.sum(d_delta_y * delta_y, 1)
        d_error = d_delta_y / bound[:, None] - 2 * tl.load(Constants + 2) * along[:, None] * delta_y
        tl.store(DV + start + rows, -d_error)
        d_squares = (-2 * along / bound)[None, :]  # twice the bound's gradient

        at_kept, _steps, at_carried = read_shares(Shares + shares, C)
        kept, carried = tl.load(at_kept)[None, :], tl.load(at_carried)[None, :]
        keep, carry, coast = tl.load(at_keep), tl.load(at_carry), tl.load(at_coast)
        d_output = tl.load(DOutput + start + rows)
        tl.debug_barrier()  # a thread loads what others have stored
        for top in range(0, D, TILE):
            tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
            hidden = tl.load(by_unit + HIDDEN * D * C + plane)
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            active, slope = activate(hidden, scales)
            d_active = tl.load(d_by_unit + D_ACTIVE_READ * D * C + plane) + d_squares * active
            d_w2, d_z2 = tl.load(after + 2 * D * K + tile), tl.load(after + 3 * D * K + tile)
            d_active += to_w[None, :] * dot(d_w2, tl.trans(delta_y), DOT)
            d_active += to_z[None, :] * dot(d_z2, tl.trans(delta_y), DOT)
            read = tl.load(d_by_unit + READ * D * C + plane)
            d_z2 = add_dot(carry * d_w2 + coast * d_z2, read * carried, d_output, DOT)
            tl.store(before + 3 * D * K + tile, d_z2)

            w2 = tl.load(state + 2 * D * K + tile)
            d_active = add_dot(d_active, w2, tl.trans(d_error), DOT)
            d_delta = tl.load(d_by_unit + D_DELTA * D * C + plane)
            d_slope = d_delta * tl.load(by_unit + DELTA_ACTIVE * D * C + plane)
            d_slope += d_squares * slope * tl.sum(w2 * w2, 1)[:, None]
            d_hidden = d_active * slope + d_slope * bend(hidden, scales)
            tl.store(d_by_unit + D_HIDDEN * D * C + plane, d_hidden)
            d_w2 = keep * d_w2 + tl.sum(d_squares * slope * slope, 1)[:, None] * w2
            d_w2 = add_dot(d_w2, read * kept, d_output, DOT)
            d_w2 = add_dot(d_w2, active, d_error, DOT)
            tl.store(before + 2 * D * K + tile, add_dot(d_w2, slope * d_delta, delta_y, DOT))

        q = tl.load(Q + start + rows)
        tl.debug_barrier()
        for top in range(0, D, TILE):
            tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
            d_q_hidden = tl.load(d_by_unit + D_Q_HIDDEN * D * C + plane)
            d_w1 = tl.load(after + tile)
            d_z1 = carry * d_w1 + coast * tl.load(after + D * K + tile)
            tl.store(before + D * K + tile, add_dot(d_z1, d_q_hidden * carried, q, DOT))
            d_w1 = add_dot(keep * d_w1, d_q_hidden * kept, q, DOT)
            d_hidden = tl.load(d_by_unit + D_HIDDEN * D * C + plane)
            tl.store(before + tile, add_dot(d_w1, d_hidden, k, DOT))
        tl.debug_barrier()


@kernel
def write_gradients(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DByUnit, DStates, DV, DKeys, DShares, DInitials,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Finish the gradients that no earlier chunk waits for: of k, the shares and W₀."""
    n = tl.program_id(1)
    initial, openings = locate_head(Initial, Openings, heads, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    after, d_by_unit = DStates + (slot + tl.num_programs(0)) * 4 * D * K, DByUnit + slot * 6 * D * C
    at_w, at_z, at_keep, _carry, _coast = write_shares(Shares + shares, C)
    at_kept, _steps, _carried = read_shares(Shares + shares, C)
    q_initial = tl.load(Q + start + rows) * (1 - tl.load(at_kept))[:, None]
    d_k = tl.load(DKeys + start + rows) - tl.load(DV + start + rows)
    met_w, met_z = tl.zeros_like(d_k), tl.zeros_like(d_k)
    d_keep = tl.zeros((TILE,), d_k.dtype)
    d_carry, d_coast = tl.zeros_like(d_keep), tl.zeros_like(d_keep)
    for top in range(0, D, TILE):
        tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
        hidden = tl.load(by_unit + HIDDEN * D * C + plane)
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        _active, slope = activate(hidden, scales)
        delta = tl.trans(slope * tl.load(by_unit + DELTA_ACTIVE * D * C + plane))
        w1, d_w1 = tl.load(state + tile), tl.load(after + tile)
        d_keep += tl.sum(d_w1 * (w1 - tl.load(initial + tile)), 1)
        d_k = add_dot(d_k, tl.trans(tl.load(d_by_unit + D_HIDDEN * D * C + plane)), w1, DOT)
        z1, d_z1 = tl.load(state + D * K + tile), tl.load(after + D * K + tile)
        d_carry += tl.sum(d_w1 * z1, 1)
        d_coast += tl.sum(d_z1 * z1, 1)
        met_w, met_z = add_dot(met_w, delta, d_w1, DOT), add_dot(met_z, delta, d_z1, DOT)
        d_q_hidden = tl.load(d_by_unit + D_Q_HIDDEN * D * C + plane)
        d_initial = add_dot((1 - tl.load(at_keep)) * d_w1, d_q_hidden, q_initial, DOT)
        tl.store(DInitials + slot * D * K + tile, d_initial)
    d_k += tl.load(at_w)[:, None] * met_w + tl.load(at_z)[:, None] * met_z
    k = tl.load(Keys + start + rows)
    d_to_w, d_to_z = tl.sum(k * met_w, 1), tl.sum(k * met_z, 1)
    tl.debug_barrier()  # every thread has its copy of what is about to be overwritten
    tl.store(DKeys + start + rows, d_k)

    met_w, met_z = tl.zeros_like(d_k), tl.zeros_like(d_k)
    for top in range(0, D, TILE):
        tile, plane = top * K + block(TILE, K), top * C + block(TILE, C)
        hidden = tl.load(by_unit + HIDDEN * D * C + plane)
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        active, _slope = activate(hidden, scales)
        d_w2, d_z2 = tl.load(after + 2 * D * K + tile), tl.load(after + 3 * D * K + tile)
        d_keep += tl.sum(d_w2 * tl.load(state + 2 * D * K + tile), 1)
        z2 = tl.load(state + 3 * D * K + tile)
        d_carry += tl.sum(d_w2 * z2, 1)
        d_coast += tl.sum(d_z2 * z2, 1)
        met_w = add_dot(met_w, tl.trans(active), d_w2, DOT)
        met_z = add_dot(met_z, tl.trans(active), d_z2, DOT)
    delta_y = tl.load(DeltaY + slot * C * K + block(C, K))
    at_w, at_z, at_keep, at_carry, at_coast = write_shares(DShares + shares, C)
    tl.store(at_w, d_to_w + tl.sum(delta_y * met_w, 1))
    tl.store(at_z, d_to_z + tl.sum(delta_y * met_z, 1))
    tl.store(at_coast, tl.sum(d_coast, 0))
    # These two are also the last query's kept and carried. Each address gets one sum, from here.
    tl.atomic_add(at_keep, tl.sum(d_keep, 0), sem="relaxed")
    tl.atomic_add(at_carry, tl.sum(d_carry, 0), sem="relaxed")
