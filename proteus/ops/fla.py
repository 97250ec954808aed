"""The matrix rules through flash-linear-attention's kernels.

It shares our layouts, [B, T, H, K] and a state [B, H, K, V]. Its default scales q by K^-0.5, which
ours never do. The mask is already in the written keys.
"""

from typing import Any

import torch
from torch import Tensor

PLAIN: dict[str, Any] = {"scale": 1.0, "output_final_state": True}


def retnet(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    from fla.ops.simple_gla import chunk_simple_gla

    q, k, v = (x.to(dtype) for x in (q, k, v))
    return chunk_simple_gla(q, k, v, g=log_decay, initial_state=memory, **PLAIN)


def gated_delta(
    memory: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v = (x.to(dtype) for x in (q, k, v))
    return chunk_gated_delta_rule(q, k, v, g=log_decay, beta=beta, initial_state=memory, **PLAIN)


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
    from fla.ops.comba import chunk_comba

    q, k, v, p = (x.to(dtype) for x in (q, k, v, p))
    return chunk_comba(q, k, v, p, g=log_decay, beta=beta, initial_state=memory, **PLAIN)
