"""The matrix rules through flash-linear-attention's kernels.

fla has our layouts: inputs [B, T, H, K] and a state [B, H, K, V]. By default it scales q by K^-0.5,
so we pass scale=1. The caller has already applied the mask to k.

Its public functions cause a graph break, so we call their forward and backward passes directly.
"""

from typing import Any

import torch
from torch import Tensor

from proteus.ops.custom import custom_op

CHUNK = 64


def retnet(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _run(dtype, memory, (q, k, v, None), log_decay, None)


def gated_delta(
    memory: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """With a decay for each key coordinate, [B, T, H, K], this is KDA."""
    return _run(dtype, memory, (q, k, v, None), log_decay, beta)


def comba(
    memory: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    return _run(dtype, memory, (q, k, v, p), log_decay, beta)


def _run(
    dtype: torch.dtype, memory: Tensor, vectors: tuple[Tensor | None, ...], *gates: Tensor | None
) -> tuple[Tensor, Tensor]:
    narrow = [None if x is None else x.to(dtype) for x in vectors]
    return _recurrence(*(None if x is None else x.contiguous() for x in (memory, *narrow, *gates)))


def _saved_like(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Any, log_decay: Tensor, beta: Any
) -> list[Tensor]:
    """The cumulative log decays (Comba also saves exclusive ones), and a delta rule's inverse.

    Before the inverse, KDA saves its decayed products of queries and keys.
    """
    sums = [k.new_empty(log_decay.shape, dtype=torch.float32) for _ in range(1 + (p is not None))]
    squares = (beta is not None) + (log_decay.ndim == 4)
    return [*sums, *(k.new_empty(*k.shape[:3], CHUNK) for _ in range(squares))]


def _forward(
    keep: bool, state: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Any, log_decay: Tensor, beta: Any
) -> list[Tensor]:
    shared = {"scale": 1.0, "initial_state": state, "output_final_state": True}
    with torch.cuda.device(q.device if q.is_cuda else -1):
        if p is not None:
            from fla.ops.comba import chunk as comba

            g0, g, y, solve, after = comba.chunk_comba_fwd(q, k, v, p, log_decay, beta, **shared)
            saved = [g0, g, solve]
        elif log_decay.ndim == 4:
            from fla.ops.kda.chunk_fwd import chunk_kda_fwd

            y, after, *saved = chunk_kda_fwd(q, k, v, log_decay, beta, **shared)[:5]
        elif beta is not None:
            from fla.ops.gated_delta_rule import chunk as delta

            results = delta.chunk_gated_delta_rule_fwd(q, k, v, log_decay, beta, **shared)
            g, y, solve, after = results[:4]
            saved = [g, solve]
        else:
            from fla.ops.simple_gla import chunk as gla

            saved = [gla.chunk_local_cumsum(log_decay, chunk_size=CHUNK, scale=gla.RCP_LN2)]
            y, after = gla.chunk_simple_gla_fwd(q, k, v, saved[0], **shared)
    return [y.to(v.dtype), after.to(state.dtype), *(saved if keep else ())]


def _backward(d_y: Tensor, d_state: Tensor, saved: list[Tensor], *inputs: Any) -> list[Any]:
    state, q, k, v, p, log_decay, beta = inputs
    shared = {"scale": 1.0, "initial_state": state, "do": d_y, "dht": d_state}
    d_p = d_beta = None
    with torch.cuda.device(q.device if q.is_cuda else -1):
        if p is not None:
            from fla.ops.comba import chunk as comba

            results = comba.chunk_comba_bwd(q, k, v, p, *saved[:2], beta, saved[2], **shared)
            *d_qkv, d_p, d_beta, d_decay, d_first = results
        elif log_decay.ndim == 4:
            from fla.ops.kda.chunk_bwd import chunk_kda_bwd

            results = chunk_kda_bwd(q, k, v, beta, *saved[1:], g=saved[0], **shared)
            *d_qkv, d_beta, d_decay, d_first = results[:6]
        elif beta is not None:
            from fla.ops.gated_delta_rule import chunk as delta

            results = delta.chunk_gated_delta_rule_bwd(q, k, v, saved[0], beta, saved[1], **shared)
            *d_qkv, d_beta, d_decay, d_first = results[:6]
        else:
            from fla.ops.simple_gla import chunk as gla

            *d_qkv, d_sums, d_first = gla.chunk_simple_gla_bwd(q, k, v, saved[0], None, **shared)
            d_decay = gla.chunk_local_cumsum(d_sums, chunk_size=CHUNK, reverse=True)
    gradients = zip((d_first, *d_qkv, d_p, d_decay, d_beta), inputs, strict=True)
    return [None if d is None else d.to(x.dtype).contiguous() for d, x in gradients]


_recurrence = custom_op(
    "matrix_fla",
    "Tensor state, Tensor q, Tensor k, Tensor v, Tensor? p, Tensor log_decay, Tensor? beta",
    "",
    _forward,
    _backward,
    _saved_like,
)
