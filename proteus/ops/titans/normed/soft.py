"""Titans with each hidden unit scaled per token, for training a learned schedule.

    M(x; W) = x + norm(w2ᵀ (scale * mask * silu(w1ᵀ x)))

No fused kernel has the gradient of `scale`, so this is the plain chunk form under autograd.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus.ops.chunks import decay_from_start
from proteus.ops.draw import Draw
from proteus.ops.titans.base import TitansState
from proteus.ops.titans.layout import chunk_shares
from proteus.ops.titans.normed.piece import NORM_EPS
from proteus.ops.titans.normed.rule import Titans


class SoftTitans(Titans):
    """Takes the further input `scale` [B, T, H, D]."""

    fused = ()

    def _in_step(
        self, state: TitansState, offset: int, openings: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, TitansState]:
        (weights, velocity, anchor, _), length = state, inputs["k"].shape[1]
        is_open = torch.arange(length, device=openings.device)[:, None] >= openings  # [T, D]
        by_head = {name: x.transpose(1, 2) for name, x in inputs.items()}
        by_head["scale"] = by_head["scale"] * is_open
        by_head["unit_decay"] = by_head["log_decay"][..., None] * is_open
        ends = range(self.chunk - offset, length + 1, self.chunk)
        sizes, outputs = [b - a for a, b in pairwise(sorted({0, *ends, length}))], []
        for piece in zip(*(x.split(sizes, 2) for x in by_head.values()), strict=True):
            named = dict(zip(by_head, piece, strict=True))
            output, weights, velocity = _piece(weights, velocity, anchor, **named)
            outputs.append(output)
            anchor = weights if len(outputs) <= len(ends) else anchor
        after = zip((weights, velocity, anchor), state, strict=False)
        kept = (torch.where(is_open[-1], new, old) for new, old in after)
        state = TitansState(*kept, (state.offset + length) % self.chunk)  # type: ignore[call-arg]
        return torch.cat(outputs, 2).transpose(1, 2), state

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs, weights = super().example(draw)
        return inputs | {"scale": draw.vectors(weights["w1"].shape[-1]).sigmoid()}, weights


def _piece(
    weights: Tensor,
    velocity: Tensor,
    anchor: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor,
    momentum: Tensor,
    log_decay: Tensor,
    scale: Tensor,
    unit_decay: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run C tokens of one chunk, each input as [B, H, C, ...]."""
    (w1, w2), (z1, z2), (a1, a2) = (x.unbind(2) for x in (weights, velocity, anchor))
    hidden = k @ a1
    gate = hidden.sigmoid()
    active = scale * hidden * gate
    normed, factor = _normed(active @ a2.mT)
    error = k + normed - v
    delta_y = factor * (error - normed * (error * normed).mean(-1, keepdim=True))
    delta_hidden = scale * gate * (1 + hidden * (1 - gate)) * (delta_y @ a2)

    size, kept = q.shape[2], decay_from_start(unit_decay.mT).mT  # [B, H, C, D]
    shares = chunk_shares(rate, momentum, log_decay).mT.split([size, size, 1, 1, 1, 1], -1)
    _, steps, carried, to_weights, to_velocity, coast = shares
    read = scale * F.silu(
        kept * (q @ w1) + carried * (q @ z1) + (steps * (q @ k.mT)) @ delta_hidden
    )
    y = (kept * read) @ w2.mT + carried * (read @ z2.mT) + (steps * (read @ active.mT)) @ delta_y

    left, right = torch.stack([k, delta_y], 2).mT, torch.stack([delta_hidden, active], 2)
    weights = kept[:, :, None, -1:] * weights + carried[:, :, None, -1:] * velocity
    weights = weights + (left * to_weights.mT[:, :, None]) @ right
    velocity = coast[:, :, None, :1] * velocity + (left * to_velocity.mT[:, :, None]) @ right
    return q + _normed(y)[0], weights, velocity


def _normed(y: Tensor) -> tuple[Tensor, Tensor]:
    factor = (y.square().mean(-1, keepdim=True) + NORM_EPS).rsqrt()
    return y * factor, factor
