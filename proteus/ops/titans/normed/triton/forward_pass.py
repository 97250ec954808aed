"""The forward kernel, which also recomputes a span's states."""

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
    silu_slope,
)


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
        tokens, offset, openings, visited = locate_chunk(Openings, heads, chunks, chunk, K, D, C)
        q, k, v = tl.load(Q + tokens), tl.load(Keys + tokens), tl.load(V + tokens)
        steps, carried, to_weights, to_velocity, carry, coast = load_rows(Shares + offset, C)
        _, _, _, _, delta_y = inner_error(
            state, openings, visited, chunk, k, v, width, K, D, C, TILE, DOT
        )
        scores = steps * dot(q, tl.trans(k), DOT)
        read, overlap = tl.zeros_like(q), tl.zeros_like(steps)
        for top in range(0, visited, TILE):
            units, opens_at, mask = locate_tile(openings, top, chunk, K, C, TILE)
            kept, keep = load_kept(Shares + offset, opens_at, C)
            here = state + units
            w1, z1 = tl.load(here), tl.load(here + D * K)
            w2, z2 = tl.load(here + 2 * D * K), tl.load(here + 3 * D * K)
            hidden = dot(k, tl.trans(w1), DOT)
            active = tl.where(mask, hidden * tl.sigmoid(hidden), 0.0)
            delta_hidden = tl.where(mask, silu_slope(hidden) * dot(delta_y, tl.trans(w2), DOT), 0.0)
            if READS:
                q_hidden = kept * dot(q, tl.trans(w1), DOT) + carried * dot(q, tl.trans(z1), DOT)
                q_hidden += dot(scores, delta_hidden, DOT)
                q_active = tl.where(mask, q_hidden * tl.sigmoid(q_hidden), 0.0)
                read += dot(q_active * kept, w2, DOT) + dot(q_active * carried, z2, DOT)
                overlap += dot(q_active, tl.trans(active), DOT)
            else:
                before = Out + (n * tl.num_programs(0) + sequence) * 4 * D * K + units
                tl.store(before, w1)
                tl.store(before + D * K, z1)
                tl.store(before + 2 * D * K, w2)
                tl.store(before + 3 * D * K, z2)
            by_unit1, by_unit2 = tl.trans(delta_hidden), tl.trans(active)
            tl.debug_barrier()  # every thread has its copy of what is about to be overwritten
            tl.store(here, keep * w1 + carry * z1 + dot(by_unit1, k * to_weights, DOT))
            tl.store(here + D * K, coast * z1 + dot(by_unit1, k * to_velocity, DOT))
            tl.store(
                here + 2 * D * K, keep * w2 + carry * z2 + dot(by_unit2, delta_y * to_weights, DOT)
            )
            tl.store(here + 3 * D * K, coast * z2 + dot(by_unit2, delta_y * to_velocity, DOT))
        if READS:
            tl.store(Out + tokens, read + dot(steps * overlap, delta_y, DOT))
        tl.debug_barrier()
