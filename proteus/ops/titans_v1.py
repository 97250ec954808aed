"""Titans with a plain gradient step and a norm on the memory's output. Do not train with it.

    M(x; W) = x + norm(w2ᵀ (mask * silu(w1ᵀ x)))
    u = gradient of ½ |M(k; W°) - v|² at W°, the weights at the last multiple of `chunk`
    Z = momentum Z - rate u        W = a W + Z        on the open hidden units
    y = M(q; W)

The norm puts the inner step far past its stability limit, so the outer gradient explodes beyond
about 1,000 tokens. It runs the models that were saved with it, and is the contract's negative
control. It has the state and the argument checks of `Titans`.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from proteus.ops.arguments import require_tensor
from proteus.ops.chunks import decay_from_start
from proteus.ops.draw import Draw
from proteus.ops.layout import PLAIN
from proteus.ops.matrix import outer
from proteus.ops.titans.chunks import TitansState, chunk_shares
from proteus.ops.titans.rule import Titans

NORM_EPS = 0.01


class TitansV1(Titans):
    """The optional input `scale` [B, T, H, D] multiplies the hidden units, as in `SoftTitans`."""

    fused = ()
    has_cpp_step = False
    layouts = (PLAIN,)  # the norm ties all coordinates of the output together

    def __init__(self, w1: Tensor, w2: Tensor, chunk: int = 16) -> None:
        super().__init__(w1, chunk)
        require_tensor("w2", w2, w1.device)
        if w2.ndim != 3 or w1.shape != w2.mT.shape:
            raise UserError(
                f"w1 is {list(w1.shape)} and w2 is {list(w2.shape)}.",
                "Give [H, K, D] and [H, D, K]: Titans' keys and values have one width.",
            )
        self.w2 = w2

    def initial_weights(self) -> Tensor:
        return torch.stack([self.w1, self.w2.mT], 1)

    def step(
        self,
        state: TitansState,
        mask: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: Tensor | float = 1.0,
        **gates: Tensor,
    ) -> tuple[Tensor, TitansState]:
        rate, momentum, log_decay = (gates[name][..., None, None, None] for name in self.gates)
        is_open = mask[:, None, None, None]
        q, k, v, units = (x[:, :, None] for x in (q, k, v, mask[:, None] * scale))
        active, delta_hidden, delta_y = _inner_gradient(state.anchor, units, k, v)
        u = torch.cat([outer(k, delta_hidden), outer(delta_y, active)], 2)
        velocity = torch.where(is_open, momentum * state.velocity - rate * u, state.velocity)
        weights = torch.where(is_open, log_decay.exp() * state.weights + velocity, state.weights)
        offset = (state.offset + 1) % self.chunk
        anchor = torch.where(offset.view(-1, 1, 1, 1, 1) == 0, weights, state.anchor)
        w1, w2 = weights.unbind(2)
        output = q + _normed((units * F.silu(q @ w1)) @ w2.mT)[0]
        return output[:, :, 0], TitansState(weights, velocity, anchor, offset)

    def _in_step(
        self, state: TitansState, offset: int, openings: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, TitansState]:
        length = inputs["k"].shape[1]
        is_open = torch.arange(length, device=openings.device)[:, None] >= openings  # [T, D]
        by_head = {name: x.transpose(1, 2) for name, x in inputs.items()}
        by_head["units"] = by_head.pop("scale", 1.0) * is_open[None, None]
        by_head["unit_decay"] = by_head["log_decay"][..., None] * is_open
        chunk_ends = range(self.chunk - offset, length + 1, self.chunk)
        sizes = [end - begin for begin, end in pairwise(sorted({0, *chunk_ends, length}))]
        weights, velocity, anchor, _ = state
        outputs = []
        for piece in zip(*(x.split(sizes, 2) for x in by_head.values()), strict=True):
            tokens = dict(zip(by_head, piece, strict=True))
            output, weights, velocity = _run_chunk(weights, velocity, anchor, **tokens)
            outputs.append(output)
            anchor = weights if len(outputs) <= len(chunk_ends) else anchor
        weights, velocity, anchor = (
            torch.where(is_open[-1], new, old)
            for new, old in zip((weights, velocity, anchor), state[:3], strict=True)
        )
        after = TitansState(weights, velocity, anchor, (state.offset + length) % self.chunk)
        return torch.cat(outputs, 2).transpose(1, 2), after

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs = draw.qkv() | {
            "v": draw.vectors(),
            "rate": 0.05 * draw.gate(),
            "momentum": 0.9 * draw.gate(),
            "log_decay": draw.gate(6).log(),
        }
        heads, dim, hidden = draw.heads, draw.dim, draw.width or 2 * draw.dim + 1
        w1, w2 = draw.normal(heads, dim, hidden), 0.05 * draw.normal(heads, hidden, dim)
        return inputs, {"w1": w1, "w2": w2}


def _normed(y: Tensor) -> tuple[Tensor, Tensor]:
    factor = (y.square().mean(-1, keepdim=True) + NORM_EPS).rsqrt()
    return y * factor, factor


def _inner_gradient(
    anchor: Tensor, units: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the factors of each token's u: kᵀ delta_hidden for w1, and delta_yᵀ active for w2."""
    w1, w2 = anchor.unbind(2)
    hidden = k @ w1
    gate = hidden.sigmoid()
    active = units * hidden * gate
    normed, factor = _normed(active @ w2.mT)
    error = k + normed - v
    delta_y = factor * (error - normed * (error * normed).mean(-1, keepdim=True))
    return active, units * gate * (1 + hidden * (1 - gate)) * (delta_y @ w2), delta_y


def _run_chunk(
    weights: Tensor,
    velocity: Tensor,
    anchor: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor,
    momentum: Tensor,
    log_decay: Tensor,
    units: Tensor,
    unit_decay: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run C tokens of one chunk, each input as [B, H, C, ...]. `titans.chunks` has the method."""
    (w1, w2), (z1, z2) = weights.unbind(2), velocity.unbind(2)
    active, delta_hidden, delta_y = _inner_gradient(anchor, units, k, v)

    kept = decay_from_start(unit_decay.mT).mT  # [B, H, C, D], as a locked unit does not decay
    shares = chunk_shares(rate, momentum, log_decay).mT.split([1, q.shape[2], 1, 1, 1, 1], -1)
    _, steps, carried, to_weights, to_velocity, coast = shares
    hidden = kept * (q @ w1) + carried * (q @ z1) + (steps * (q @ k.mT)) @ delta_hidden
    read = units * F.silu(hidden)
    y = (kept * read) @ w2.mT + carried * (read @ z2.mT) + (steps * (read @ active.mT)) @ delta_y

    left, right = torch.stack([k, delta_y], 2).mT, torch.stack([delta_hidden, active], 2)
    weights = kept[:, :, None, -1:] * weights + carried[:, :, None, -1:] * velocity
    weights = weights + (left * to_weights.mT[:, :, None]) @ right
    velocity = coast[:, :, None, :1] * velocity + (left * to_velocity.mT[:, :, None]) @ right
    return q + _normed(y)[0], weights, velocity


def titans_v1(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor,
    momentum: Tensor,
    log_decay: Tensor,
    w1: Tensor,
    w2: Tensor,
    chunk: int = 16,
    mask: Tensor | None = None,
    state: TitansState | None = None,
    kernel: str = "auto",
) -> tuple[Tensor, TitansState]:
    """Run the memory from the initial weights w1 [H, K, D] and w2 [H, D, K]; `mask` covers D."""
    gates = {"rate": rate, "momentum": momentum, "log_decay": log_decay}
    return TitansV1(w1, w2, chunk)(mask, state, kernel, PLAIN, q=q, k=k, v=v, **gates)
