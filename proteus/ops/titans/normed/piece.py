"""One piece of Titans' recurrence, forward and backward.

A piece is up to a chunk of tokens with the same open units and the same anchor. This is the only
sequential part of the op, so its backward is written out: autograd's spends most of its time on
elementwise passes over the state.

Shapes leave out the leading B*H. A layer's state is [2K, D]: its weights above their velocity.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus.ops.first_order import first_order_only

NORM_EPS = 0.01

_through_silu = torch.ops.aten.silu_backward  # (grad, x) -> grad * silu'(x)


class Piece(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        state1: Tensor,  # [2K, D]
        state2: Tensor,  # [2K, D]
        anchor1: Tensor | None,  # [K, D]; None where the anchor is the state's own weights
        anchor2: Tensor | None,  # [K, D]
        k: Tensor,  # [C, K]
        residual: Tensor,  # [C, K]: k - v
        q_pair: Tensor,  # [C, 2K]: q, scaled for the weights and for the velocity
        k_pair: Tensor,  # [C, 2K]: k, scaled by `to_end`
        scores: Tensor,  # [C, C]: steps * (q @ kᵀ)
        to_end: Tensor,  # [C, 2]: each gradient's coefficient in the last weights and velocity
        carry: Tensor,  # [2, 2]: maps the first weights and velocity to the last
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the new states, and the three parts that the output is a weighted sum of."""
        ctx.anchored = anchor1 is not None
        if anchor1 is None or anchor2 is None:
            anchor1, anchor2 = state1[:, : k.shape[-1]], state2[:, : k.shape[-1]]

        # The inner gradient is kᵀ delta_hidden for layer 1 and delta_yᵀ active for layer 2.
        hidden = torch.bmm(k, anchor1)
        active = F.silu(hidden)
        y = torch.bmm(active, anchor2.mT)
        scale = _mean(y, y).add_(NORM_EPS).rsqrt_()
        normed = y.mul_(scale)
        error = residual + normed
        along = _mean(error, normed)
        delta_y = torch.addcmul(error, normed, along, value=-1).mul_(scale)
        delta_active = torch.bmm(delta_y, anchor2)
        delta_hidden = _through_silu(delta_active, hidden)

        q_hidden = torch.bmm(q_pair, state1).baddbmm_(scores, delta_hidden)
        q_active = F.silu(q_hidden)

        delta_pair = (to_end[..., None] * delta_y[:, :, None]).flatten(2)
        ctx.save_for_backward(
            *(state1, state2, anchor1, anchor2, k, q_pair, k_pair, scores, to_end, carry),
            *(hidden, active, scale, normed, error, along, delta_y, delta_active, delta_hidden),
            *(q_hidden, q_active, delta_pair),
        )
        return (
            _carry(carry, state1).baddbmm_(k_pair.mT, delta_hidden),
            _carry(carry, state2).baddbmm_(delta_pair.mT, active),
            torch.bmm(q_active, state2.mT),  # [C, 2K]
            torch.bmm(q_active, active.mT),  # [C, C]
            delta_y,
        )

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        # A caller may run backward under autocast; the state stays in float32 all the same.
        with torch.autocast(grads[0].device.type, enabled=False):
            return _backward(ctx.saved_tensors, ctx.anchored, *(g.contiguous() for g in grads))


def _backward(
    saved: tuple[Tensor, ...],
    anchored: bool,
    d_next1: Tensor,
    d_next2: Tensor,
    d_read: Tensor,
    d_overlap: Tensor,
    d_delta_y: Tensor,
) -> tuple[Tensor | None, ...]:
    state1, state2, anchor1, anchor2, k, q_pair, k_pair, scores, to_end, carry = saved[:10]
    hidden, active, scale, normed, error, along, delta_y, delta_active, delta_hidden = saved[10:19]
    q_hidden, q_active, delta_pair = saved[19:]

    # The read and the state's update.
    d_q_hidden = _through_silu(torch.bmm(d_read, state2).baddbmm_(d_overlap, active), q_hidden)
    d_state1 = _carry(carry.mT, d_next1).baddbmm_(q_pair.mT, d_q_hidden)
    d_state2 = _carry(carry.mT, d_next2).baddbmm_(d_read.mT, q_active)
    d_carry = _halves(d_next1) @ _halves(state1).mT + _halves(d_next2) @ _halves(state2).mT
    d_q_pair, d_scores = torch.bmm(d_q_hidden, state1.mT), torch.bmm(d_q_hidden, delta_hidden.mT)
    d_k_pair = torch.bmm(delta_hidden, d_next1.mT)
    d_delta_pair = torch.bmm(active, d_next2.mT).unflatten(2, (2, -1))
    d_to_end = (d_delta_pair * delta_y[:, :, None]).sum(-1)
    d_delta_hidden = torch.bmm(scores.mT, d_q_hidden).baddbmm_(k_pair, d_next1)
    d_active = torch.bmm(d_overlap.mT, q_active).baddbmm_(delta_pair, d_next2)

    # The inner gradient, which brings in the second derivatives of SiLU and of the norm.
    d_delta_active = _through_silu(d_delta_hidden, hidden)
    d_delta_y = torch.baddbmm(d_delta_y, d_delta_active, anchor2.mT)
    for half in range(2):
        d_delta_y.addcmul_(d_delta_pair[:, :, half], to_end[:, :, half, None])
    d_along = _mean(d_delta_y, normed)
    d_error = torch.addcmul(d_delta_y, normed, d_along, value=-1).mul_(scale)
    d_normed = torch.addcmul(d_error, (d_delta_y * along).addcmul_(error, d_along), scale, value=-1)
    radial = _mean(d_normed, normed).add_(_mean(d_delta_y, delta_y))
    d_y = d_normed.addcmul_(normed, radial, value=-1).mul_(scale)
    gate = hidden.sigmoid()
    # silu'' = σ (1 - σ) (2 + x - 2 silu)
    curvature = (
        torch.add(hidden, active, alpha=-2).add_(2).mul_(gate.addcmul_(gate, gate, value=-1))
    )
    d_hidden = _through_silu(d_active.baddbmm_(d_y, anchor2), hidden)
    d_hidden.addcmul_(d_delta_hidden.mul_(delta_active), curvature)

    d_k = torch.bmm(d_hidden, anchor1.mT)
    d_anchor1 = torch.bmm(k.mT, d_hidden)
    d_anchor2 = torch.bmm(delta_y.mT, d_delta_active).baddbmm_(d_y.mT, active)
    d_inputs = (d_k, d_error, d_q_pair, d_k_pair, d_scores, d_to_end, d_carry)
    if anchored:
        return d_state1, d_state2, d_anchor1, d_anchor2, *d_inputs
    d_state1[:, : k.shape[-1]].add_(d_anchor1)
    d_state2[:, : k.shape[-1]].add_(d_anchor2)
    return d_state1, d_state2, None, None, *d_inputs


def _mean(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).mean(-1, keepdim=True)


def _halves(state: Tensor) -> Tensor:
    return state.unflatten(1, (2, -1)).flatten(2)


def _carry(carry: Tensor, state: Tensor) -> Tensor:
    """Mix the weights and the velocity by a 2 x 2 matrix, in one pass over them."""
    result = torch.empty_like(state, memory_format=torch.contiguous_format)
    torch.bmm(carry, _halves(state), out=_halves(result))
    return result
