"""The fast-weight network, as pure functions.

    M(x) = W_out [silu(W_in x) * (W_gate x)]          loss = -vᵀ M(k)

    weights, velocity   [B, H, 3, D, D], in the order in, gate, out; each stored as [out, in]
    q, k, v             [B, T, H, D]
    rates               [B, T, H, 3]
    momentum            [B, H]

They compute in float32, or in float64 for float64 inputs, whatever autocast says.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError


def read(weights: Tensor, q: Tensor) -> Tensor:
    """Return M(q), as [B, T, H, D]."""
    _require_shapes(q=q, weights=weights)
    dtype = torch.promote_types(q.dtype, torch.float32)
    with without_autocast(q):
        w_in, w_gate, w_out = weights.to(dtype).unbind(2)
        x = _by_head(q, dtype)
        return ((F.silu(x @ w_in.mT) * (x @ w_gate.mT)) @ w_out.mT).transpose(1, 2).to(q.dtype)


def write(
    weights: Tensor,
    velocity: Tensor,
    k: Tensor,
    v: Tensor,
    rates: Tensor,
    momentum: Tensor,
    renormalize: bool = True,
    renormalize_output: bool = True,
) -> tuple[Tensor, Tensor]:
    """Write one segment, with every token's gradient taken at `weights`.

        velocity = momentum velocity + Σ_t rates[t] gradient[t]
        weights = weights - velocity, each row scaled back to the norm it had before

    Without `renormalize_output`, W_out is left to add up. The gradients are in closed form:
    autograd cannot run under inference mode.
    """
    _require_shapes(k=k, v=v, rates=rates, momentum=momentum, weights=weights, velocity=velocity)
    dtype = torch.promote_types(k.dtype, torch.float32)
    with without_autocast(k):
        weights = weights.to(dtype)
        w_in, w_gate, w_out = weights.unbind(2)
        k, v, rates = (_by_head(x, dtype) for x in (k, v, rates))
        rate_in, rate_gate, rate_out = rates.split(1, -1)
        a, b, z = k @ w_in.mT, k @ w_gate.mT, v @ w_out
        gate = a.sigmoid()
        active = a * gate
        slope = gate + active * (1 - gate)
        # The negative gradients of W_in, W_gate and W_out, each summed over tokens at its rates.
        descent = [
            (z * b * slope).mT @ (rate_in * k),
            (z * active).mT @ (rate_gate * k),
            (rate_out * v).mT @ (active * b),
        ]
        velocity = momentum.to(dtype)[..., None, None, None] * velocity - torch.stack(descent, 2)
        updated = weights - velocity
        if renormalize:
            scale = _row_norms(weights) / _row_norms(updated).clamp(min=1e-12)
            if not renormalize_output:
                scale = torch.cat([scale[:, :, :2], torch.ones_like(scale[:, :, 2:])], 2)
            updated = updated * scale
        return updated, velocity


def _by_head(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return [B, H, T, ...], laid out so, or each product with it would make its own copy."""
    return x.to(dtype).transpose(1, 2).contiguous()


def _require_shapes(**tensors: Tensor) -> None:
    """Check shapes, as a missing axis would broadcast wrongly. The first tensor is [B, T, H, D]."""
    first = next(iter(tensors.values()))
    batch, length, heads, dim = first.shape if first.ndim == 4 else (-1,) * 4
    state = (batch, heads, 3, dim, dim)
    others = {"rates": (batch, length, heads, 3), "momentum": (batch, heads)}
    for name, x in tensors.items():
        wanted = ({"weights": state, "velocity": state} | others).get(name, first.shape)
        # One state may serve a batch of tokens, and one token a batch of states.
        if first.ndim != 4 or x.ndim != len(wanted) or x.shape[1:] != wanted[1:]:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in tensors.items())
            raise UserError(f"The shapes disagree: {shapes}.", "See help(mone.ops).")


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def _row_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True)
