"""The keys' path: the writes to the state, and their gradients.

A loop over tiles holds few matrices, so that they fit in registers. There is a barrier wherever a
thread may load what another has stored.
"""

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
    D_DELTA,
    D_DELTA_READ,
    D_HIDDEN,
    D_Q_HIDDEN,
    DELTA_ACTIVE,
    HIDDEN,
    READ,
    W1,
    W2,
    Z1,
    Z2,
    activate,
    bend,
    block,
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
    initial, openings, visited = locate_head(Initial, Openings, heads, (first + count) * C, K, D)
    for n in tl.range(count, disable_licm=True):
        slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
        before, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
        after = States + (slot + tl.num_programs(0)) * 4 * D * K
        k = tl.load(Keys + start + rows)
        sums, curvature = no_sums(k, TILE), tl.zeros((TILE, C), k.dtype)
        for top in range(0, visited, TILE):
            hidden = dot(load_tile(before, W1, top, D, TILE, K), tl.trans(k), DOT)
            store_tile(by_unit, HIDDEN, top, D, hidden)
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            active, slope = activate(hidden, scales)
            w2 = load_tile(before, W2, top, D, TILE, K)
            curvature += active * active + slope * slope * tl.sum(w2 * w2, 1)[:, None]
            sums = add_across(sums, active, w2, DOT)
        error = k - tl.load(V + start + rows) + tl.sum(sums, 0)
        bound = tl.load(Constants + 1) + tl.sum(curvature, 0)
        bound += tl.load(Constants + 2) * tl.sum(error * error, 1)
        delta_y = error / bound[:, None]
        tl.store(Bounds + slot * C + tl.arange(0, C), bound)
        tl.store(DeltaY + slot * C * K + block(C, K), delta_y)

        at_w, at_z, at_keep, at_carry, at_coast = write_shares(Shares + shares, C)
        to_w, to_z = tl.load(at_w)[:, None], tl.load(at_z)[:, None]
        keep, carry, coast = tl.load(at_keep), tl.load(at_carry), tl.load(at_coast)
        tl.debug_barrier()
        for top in range(0, visited, TILE):
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            active, _slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
            w2 = load_tile(before, W2, top, D, TILE, K)
            store_tile(by_unit, DELTA_ACTIVE, top, D, dot(w2, tl.trans(delta_y), DOT))
            z2 = load_tile(before, Z2, top, D, TILE, K)
            store_tile(after, W2, top, D, keep * w2 + carry * z2 + dot(active, delta_y * to_w, DOT))
            store_tile(after, Z2, top, D, coast * z2 + dot(active, delta_y * to_z, DOT))
        tl.debug_barrier()
        for top in range(0, visited, TILE):
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            _active, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
            delta = slope * load_tile(by_unit, DELTA_ACTIVE, top, D, TILE, C)
            w0, z1 = load_tile(initial, 0, top, D, TILE, K), load_tile(before, Z1, top, D, TILE, K)
            w1 = w0 + keep * (load_tile(before, W1, top, D, TILE, K) - w0) + carry * z1
            store_tile(after, W1, top, D, w1 + dot(delta, k * to_w, DOT))
            store_tile(after, Z1, top, D, coast * z1 + dot(delta, k * to_z, DOT))
        tl.debug_barrier()


@kernel
def write_backward(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DOutput, DByUnit, DDeltaY, DStates, DV,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Fill `DStates` backward from its last entry, given the queries' gradients. Serial."""
    _, openings, visited = locate_head(Initial, Openings, heads, (first + count) * C, K, D)
    for back in tl.range(count, disable_licm=True):
        n = count - 1 - back
        slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
        state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
        before, d_by_unit = DStates + slot * 4 * D * K, DByUnit + slot * 6 * D * C
        after = DStates + (slot + tl.num_programs(0)) * 4 * D * K
        at_w, at_z, at_keep, at_carry, at_coast = write_shares(Shares + shares, C)
        to_w, to_z = tl.load(at_w)[None, :], tl.load(at_z)[None, :]
        k = tl.load(Keys + start + rows)
        for top in range(0, visited, TILE):
            d_delta = load_tile(d_by_unit, D_DELTA_READ, top, D, TILE, C)
            d_delta += to_w * dot(load_tile(after, W1, top, D, TILE, K), tl.trans(k), DOT)
            d_delta += to_z * dot(load_tile(after, Z1, top, D, TILE, K), tl.trans(k), DOT)
            store_tile(d_by_unit, D_DELTA, top, D, d_delta)
        tl.debug_barrier()
        sums = no_sums(k, TILE)
        for top in range(0, visited, TILE):
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            active, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
            d_delta_active = slope * load_tile(d_by_unit, D_DELTA, top, D, TILE, C)
            sums = add_across(sums, d_delta_active, load_tile(state, W2, top, D, TILE, K), DOT)
            sums = add_across(sums, active * to_w, load_tile(after, W2, top, D, TILE, K), DOT)
            sums = add_across(sums, active * to_z, load_tile(after, Z2, top, D, TILE, K), DOT)
        own = slot * C * K + block(C, K)
        delta_y, d_delta_y = tl.load(DeltaY + own), tl.load(DDeltaY + own) + tl.sum(sums, 0)
        bound, along = tl.load(Bounds + slot * C + tl.arange(0, C)), tl.sum(d_delta_y * delta_y, 1)
        d_error = d_delta_y / bound[:, None] - 2 * tl.load(Constants + 2) * along[:, None] * delta_y
        tl.store(DV + start + rows, -d_error)
        d_squares = (-2 * along / bound)[None, :]  # twice the bound's gradient

        for top in range(0, visited, TILE):
            d_active = to_w * dot(load_tile(after, W2, top, D, TILE, K), tl.trans(delta_y), DOT)
            d_active += to_z * dot(load_tile(after, Z2, top, D, TILE, K), tl.trans(delta_y), DOT)
            w2 = load_tile(state, W2, top, D, TILE, K)
            squares = tl.sum(w2 * w2, 1)[:, None]
            d_active += dot(w2, tl.trans(d_error), DOT)
            hidden = load_tile(by_unit, HIDDEN, top, D, TILE, C)
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            active, slope = activate(hidden, scales)
            d_active += load_tile(d_by_unit, D_ACTIVE_READ, top, D, TILE, C) + d_squares * active
            d_slope = load_tile(d_by_unit, D_DELTA, top, D, TILE, C)
            d_slope *= load_tile(by_unit, DELTA_ACTIVE, top, D, TILE, C)
            d_slope += d_squares * slope * squares
            d_hidden = d_active * slope + d_slope * bend(hidden, scales)
            store_tile(d_by_unit, D_HIDDEN, top, D, d_hidden)

        at_kept, _steps, at_carried = read_shares(Shares + shares, C)
        kept, carried = tl.load(at_kept)[:, None], tl.load(at_carried)[:, None]
        keep, carry, coast = tl.load(at_keep), tl.load(at_carry), tl.load(at_coast)
        d_output = tl.load(DOutput + start + rows)
        for top in range(0, visited, TILE):
            read, d_w2 = (
                load_tile(d_by_unit, READ, top, D, TILE, C),
                load_tile(after, W2, top, D, TILE, K),
            )
            d_z2 = carry * d_w2 + coast * load_tile(after, Z2, top, D, TILE, K)
            store_tile(before, Z2, top, D, d_z2 + dot(read, d_output * carried, DOT))
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            active, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
            by_squares = tl.sum(d_squares * slope * slope, 1)[:, None]
            d_w2 = keep * d_w2 + by_squares * load_tile(state, W2, top, D, TILE, K)
            d_w2 += dot(read, d_output * kept, DOT)
            d_w2 += dot(active, d_error, DOT)
            d_w2 += dot(slope * load_tile(d_by_unit, D_DELTA, top, D, TILE, C), delta_y, DOT)
            store_tile(before, W2, top, D, d_w2)
        tl.debug_barrier()
        q, k = tl.load(Q + start + rows), tl.load(Keys + start + rows)
        for top in range(0, visited, TILE):
            d_q_hidden = load_tile(d_by_unit, D_Q_HIDDEN, top, D, TILE, C)
            d_w1 = load_tile(after, W1, top, D, TILE, K)
            d_z1 = carry * d_w1 + coast * load_tile(after, Z1, top, D, TILE, K)
            store_tile(before, Z1, top, D, d_z1 + dot(d_q_hidden, q * carried, DOT))
            d_w1 = keep * d_w1 + dot(d_q_hidden, q * kept, DOT)
            d_w1 += dot(load_tile(d_by_unit, D_HIDDEN, top, D, TILE, C), k, DOT)
            store_tile(before, W1, top, D, d_w1)
        tl.debug_barrier()


@kernel
def share_gradients(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DStates, DShares,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Finish the coefficients' gradients. No chunk depends on them, so this is parallel."""
    n = tl.program_id(1)
    initial, openings, visited = locate_head(Initial, Openings, heads, (first + count) * C, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    after, k = DStates + (slot + tl.num_programs(0)) * 4 * D * K, tl.load(Keys + start + rows)
    d_to_w, d_to_z = tl.zeros((TILE, C), k.dtype), tl.zeros((TILE, C), k.dtype)
    d_keep = tl.zeros((TILE,), k.dtype)
    d_carry, d_coast = tl.zeros_like(d_keep), tl.zeros_like(d_keep)
    for layer in tl.static_range(2):
        for top in range(0, visited, TILE):
            w = load_tile(state, 2 * layer, top, D, TILE, K)
            if layer == 0:
                w -= load_tile(initial, 0, top, D, TILE, K)
            d_w = load_tile(after, 2 * layer, top, D, TILE, K)
            d_keep += tl.sum(d_w * w, 1)
            z = load_tile(state, 2 * layer + 1, top, D, TILE, K)
            d_carry += tl.sum(d_w * z, 1)
            d_coast += tl.sum(load_tile(after, 2 * layer + 1, top, D, TILE, K) * z, 1)
        # The products have a loop of their own, to save registers.
        token = tl.trans(tl.load(DeltaY + slot * C * K + block(C, K)) if layer else k)
        for top in range(0, visited, TILE):
            scales = unit_scales(openings, Constants, top, first + n, C, TILE)
            factor, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
            if layer == 0:
                factor = slope * load_tile(by_unit, DELTA_ACTIVE, top, D, TILE, C)
            d_to_w += factor * dot(load_tile(after, 2 * layer, top, D, TILE, K), token, DOT)
            d_to_z += factor * dot(load_tile(after, 2 * layer + 1, top, D, TILE, K), token, DOT)
    into_w, into_z, into_keep, into_carry, into_coast = write_shares(DShares + shares, C)
    tl.store(into_w, tl.sum(d_to_w, 0))
    tl.store(into_z, tl.sum(d_to_z, 0))
    tl.store(into_coast, tl.sum(d_coast, 0))
    # These two are also the last query's kept and carried. No other program adds to them.
    tl.atomic_add(into_keep, tl.sum(d_keep, 0), sem="relaxed")
    tl.atomic_add(into_carry, tl.sum(d_carry, 0), sem="relaxed")


@kernel
def write_gradients(
    Q, Keys, V, Shares, Initial, Openings, Constants, States, ByUnit, DeltaY, Bounds,
    DByUnit, DStates, DV, DKeys, DInitials,
    heads, chunks, first, count,
    K: tl.constexpr, D: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Finish the gradients of k and W₀. Fused with `share_gradients`, it would spill."""
    n = tl.program_id(1)
    _initial, openings, visited = locate_head(Initial, Openings, heads, (first + count) * C, K, D)
    slot, start, rows, shares = locate_chunk(heads, chunks, first, n, K, C)
    state, by_unit = States + slot * 4 * D * K, ByUnit + slot * 2 * D * C
    after, d_by_unit = DStates + (slot + tl.num_programs(0)) * 4 * D * K, DByUnit + slot * 6 * D * C
    k = tl.load(Keys + start + rows)
    at_w, at_z, at_keep, _carry, _coast = write_shares(Shares + shares, C)
    to_w, to_z, sums = tl.load(at_w)[None, :], tl.load(at_z)[None, :], no_sums(k, TILE)
    for top in range(0, visited, TILE):
        scales = unit_scales(openings, Constants, top, first + n, C, TILE)
        _active, slope = activate(load_tile(by_unit, HIDDEN, top, D, TILE, C), scales)
        delta = slope * load_tile(by_unit, DELTA_ACTIVE, top, D, TILE, C)
        d_hidden = load_tile(d_by_unit, D_HIDDEN, top, D, TILE, C)
        sums = add_across(sums, d_hidden, load_tile(state, W1, top, D, TILE, K), DOT)
        sums = add_across(sums, delta * to_w, load_tile(after, W1, top, D, TILE, K), DOT)
        sums = add_across(sums, delta * to_z, load_tile(after, Z1, top, D, TILE, K), DOT)
    d_k = tl.load(DKeys + start + rows) - tl.load(DV + start + rows) + tl.sum(sums, 0)
    tl.debug_barrier()  # every thread has its copy of what is about to be overwritten
    tl.store(DKeys + start + rows, d_k)

    at_kept, _steps, _carried = read_shares(Shares + shares, C)
    q_initial = tl.load(Q + start + rows) * (1 - tl.load(at_kept))[:, None]
    for top in range(0, D, TILE):
        d_initial = tl.zeros((TILE, K), k.dtype)
        if top < visited:
            d_initial = (1 - tl.load(at_keep)) * load_tile(after, W1, top, D, TILE, K)
            d_initial += dot(load_tile(d_by_unit, D_Q_HIDDEN, top, D, TILE, C), q_initial, DOT)
        store_tile(DInitials, slot, top, D, d_initial)
