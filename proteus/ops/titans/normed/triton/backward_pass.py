"""The backward kernel, over one span of chunks."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from proteus.ops.titans.normed.triton.tiles import (
    dot,
    inner_error,
    load_kept,
    load_rows,
    locate_chunk,
    locate_tile,
    mean_product,
    silu_slope,
)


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
    """Backpropagate `DState` in place, from the end of the span to its start."""
    sequence = tl.program_id(0).to(tl.int64)
    d_state, t = DState + sequence * 4 * D * K, tl.arange(0, C)
    is_last = t[:, None] == C - 1
    for back in range(count):
        chunk = first + count - 1 - back
        state = States + ((count - 1 - back) * tl.num_programs(0) + sequence) * 4 * D * K
        tokens, offset, openings, visited = locate_chunk(Openings, heads, chunks, chunk, K, D, C)
        q, k, v = tl.load(Q + tokens), tl.load(Keys + tokens), tl.load(V + tokens)
        d_read = tl.load(DRead + tokens)
        steps, carried, to_weights, to_velocity, carry, coast = load_rows(Shares + offset, C)
        scale, normed, error, along, delta_y = inner_error(
            state, openings, visited, chunk, k, v, width, K, D, C, TILE, DOT
        )
        qk, d_met = dot(q, tl.trans(k), DOT), dot(d_read, tl.trans(delta_y), DOT)
        scores, d_overlap = steps * qk, steps * d_met
        d_q, d_k, d_delta_y = tl.zeros_like(q), tl.zeros_like(q), tl.zeros_like(q)
        overlap, d_scores, d_kept = tl.zeros_like(qk), tl.zeros_like(qk), tl.zeros_like(qk)
        d_carried, d_coast = tl.zeros_like(carried), tl.zeros_like(carried)
        d_to_weights, d_to_velocity = tl.zeros_like(carried), tl.zeros_like(carried)

        for top in range(0, visited, TILE):
            units, opens_at, mask = locate_tile(openings, top, chunk, K, C, TILE)
            kept, keep = load_kept(Shares + offset, opens_at, C)
            here, d_here = state + units, d_state + units
            w1, z1 = tl.load(here), tl.load(here + D * K)
            w2, z2 = tl.load(here + 2 * D * K), tl.load(here + 3 * D * K)
            hidden, delta_active = dot(k, tl.trans(w1), DOT), dot(delta_y, tl.trans(w2), DOT)
            gate, slope = tl.sigmoid(hidden), tl.where(mask, silu_slope(hidden), 0.0)
            active, delta_hidden = tl.where(mask, hidden * gate, 0.0), slope * delta_active
            q_weights, q_velocity = dot(q, tl.trans(w1), DOT), dot(q, tl.trans(z1), DOT)
            q_hidden = kept * q_weights + carried * q_velocity + dot(scores, delta_hidden, DOT)
            q_active = tl.where(mask, q_hidden * tl.sigmoid(q_hidden), 0.0)

            # The read.
            of_weights, of_velocity = (
                dot(d_read, tl.trans(w2), DOT),
                dot(d_read, tl.trans(z2), DOT),
            )
            d_q_active = kept * of_weights + carried * of_velocity + dot(d_overlap, active, DOT)
            d_q_hidden = tl.where(mask, silu_slope(q_hidden) * d_q_active, 0.0)
            overlap += dot(q_active, tl.trans(active), DOT)
            d_scores += dot(d_q_hidden, tl.trans(delta_hidden), DOT)
            d_q += dot(d_q_hidden * kept, w1, DOT) + dot(d_q_hidden * carried, z1, DOT)
            d_carried += tl.sum(q_active * of_velocity + d_q_hidden * q_velocity, 1)[:, None]
            d_active = dot(tl.trans(d_overlap), q_active, DOT)
            d_delta_hidden = dot(tl.trans(scores), d_q_hidden, DOT)

            # The update.
            d_w1, d_z1 = tl.load(d_here), tl.load(d_here + D * K)
            d_w2, d_z2 = tl.load(d_here + 2 * D * K), tl.load(d_here + 3 * D * K)
            met_w1, met_z1 = dot(k, tl.trans(d_w1), DOT), dot(k, tl.trans(d_z1), DOT)
            met_w2, met_z2 = dot(delta_y, tl.trans(d_w2), DOT), dot(delta_y, tl.trans(d_z2), DOT)
            d_delta_hidden += to_weights * met_w1 + to_velocity * met_z1
            d_active += to_weights * met_w2 + to_velocity * met_z2
            d_to_weights += tl.sum(delta_hidden * met_w1 + active * met_w2, 1)[:, None]
            d_to_velocity += tl.sum(delta_hidden * met_z1 + active * met_z2, 1)[:, None]
            d_k += dot(delta_hidden * to_weights, d_w1, DOT) + dot(
                delta_hidden * to_velocity, d_z1, DOT
            )
            d_delta_y += dot(active * to_weights, d_w2, DOT) + dot(active * to_velocity, d_z2, DOT)
            d_carried += tl.where(is_last, tl.sum(d_w1 * z1 + d_w2 * z2), 0.0)
            d_coast += tl.where(t[:, None] == 0, tl.sum(d_z1 * z1 + d_z2 * z2), 0.0)
            d_keep = tl.where(is_last, tl.sum(d_w1 * w1 + d_w2 * w2, 1)[None, :], 0.0)
            d_by_unit = d_keep + q_active * of_weights + d_q_hidden * q_weights
            d_kept += dot(d_by_unit, (opens_at[:, None] == t[None, :]).to(qk.dtype), DOT)

            # The inner gradient, except its path through the norm, which needs every tile.
            d_delta_active = slope * d_delta_hidden
            curvature = tl.where(mask, gate * (1 - gate) * (2 + hidden * (1 - 2 * gate)), 0.0)
            d_hidden = slope * d_active + curvature * d_delta_hidden * delta_active
            d_delta_y += dot(d_delta_active, w2, DOT)
            d_k += dot(d_hidden, w1, DOT)
            by_w1 = dot(tl.trans(d_q_hidden * kept), q, DOT) + dot(tl.trans(d_hidden), k, DOT)
            by_z1 = dot(tl.trans(d_q_hidden * carried), q, DOT)
            by_w2 = dot(tl.trans(q_active * kept), d_read, DOT) + dot(
                tl.trans(d_delta_active), delta_y, DOT
            )
            by_z2 = dot(tl.trans(q_active * carried), d_read, DOT)
            tl.debug_barrier()
            tl.store(d_here, keep * d_w1 + by_w1)
            tl.store(d_here + D * K, carry * d_w1 + coast * d_z1 + by_z1)
            tl.store(d_here + 2 * D * K, keep * d_w2 + by_w2)
            tl.store(d_here + 3 * D * K, carry * d_w2 + coast * d_z2 + by_z2)

        d_delta_y += dot(tl.trans(steps * overlap), d_read, DOT)
        d_along = mean_product(d_delta_y, normed, width)
        d_error = scale * (d_delta_y - normed * d_along)
        d_normed = d_error - scale * (d_delta_y * along + error * d_along)
        d_y = scale * (
            d_normed
            - normed
            * (mean_product(d_normed, normed, width) + mean_product(d_delta_y, delta_y, width))
        )
        tl.debug_barrier()
        for top in range(0, visited, TILE):
            units, _, mask = locate_tile(openings, top, chunk, K, C, TILE)
            w1, w2 = tl.load(state + units), tl.load(state + 2 * D * K + units)
            hidden = dot(k, tl.trans(w1), DOT)
            active = tl.where(mask, hidden * tl.sigmoid(hidden), 0.0)
            d_hidden = tl.where(mask, silu_slope(hidden) * dot(d_y, tl.trans(w2), DOT), 0.0)
            d_k += dot(d_hidden, w1, DOT)
            d_w1 = tl.load(d_state + units) + dot(tl.trans(d_hidden), k, DOT)
            d_w2 = tl.load(d_state + 2 * D * K + units) + dot(tl.trans(active), d_y, DOT)
            tl.debug_barrier()
            tl.store(d_state + units, d_w1)
            tl.store(d_state + 2 * D * K + units, d_w2)

        d_qk = steps * d_scores
        tl.store(DQ + tokens, d_q + dot(d_qk, k, DOT))
        tl.store(DKeys + tokens, d_k + d_error + dot(tl.trans(d_qk), q, DOT))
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
