"""Titans with a norm on the memory's output: `model.mixer=titans`.

M(x; W) = x + norm(w2ᵀ (mask * silu(w1ᵀ x)))
u = gradient of ½ |M(k; W°) - v|² at W°, the weights at the last multiple of `chunk`
Z = momentum Z - rate u,   W = a W + Z     on the open hidden units
y = M(q; W)

The norm puts the inner step far past its stability limit, so the outer gradient explodes beyond
about 1,000 tokens. To train, use `stable_titans`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from proteus.ops.arguments import require_tensor
from proteus.ops.draw import Draw
from proteus.ops.matrix import outer
from proteus.ops.reading import PLAIN
from proteus.ops.titans.base import MLPRule, TitansState
from proteus.ops.titans.normed.chunks import plan_cuts, run_cuts
from proteus.ops.titans.normed.fused import run_fused
from proteus.ops.titans.normed.piece import NORM_EPS


def _backend(kernel: str) -> Any:
    """Import lazily, as Triton may be missing. `torch.compile` cannot trace `import_module`."""
    if kernel == "cpp":
        from proteus.ops.cpp import titans

        return titans
    from proteus.ops.titans.normed import triton

    return triton


class Titans(MLPRule):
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
        rate: Tensor,
        momentum: Tensor,
        log_decay: Tensor,
        scale: Tensor | float = 1.0,
    ) -> tuple[Tensor, TitansState]:
        rate, momentum, decay = (
            x[..., None, None, None] for x in (rate, momentum, log_decay.exp())
        )
        is_open, units = mask[:, None, None, None], mask[:, None] * scale
        velocity = momentum * state.velocity - rate * _gradient(state.anchor, units, k, v)
        velocity = torch.where(is_open, velocity, state.velocity)
        weights = torch.where(is_open, decay * state.weights + velocity, state.weights)
        offset = (state.offset + 1) % self.chunk
        anchor = torch.where(offset.view(-1, 1, 1, 1, 1) == 0, weights, state.anchor)
        *_, normed = _apply(weights, units, q)
        return q + normed, TitansState(weights, velocity, anchor, offset)

    def _whole_chunks(
        self,
        kernel: str,
        state: TitansState,
        openings: Tensor,
        exact: bool,
        inputs: dict[str, Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        backend = _backend(kernel)
        return run_fused(
            backend, state.weights, state.velocity, openings, self.chunk, exact, inputs
        )

    @torch.compiler.disable  # it plans its cuts on the host
    def _in_step(
        self, state: TitansState, offset: int, openings: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, TitansState]:
        if (openings.diff() < 0).any():
            openings, order = openings.sort(stable=True)
            output, state = self._in_step(state.reorder_units(order), offset, openings, inputs)
            return output, state.reorder_units(order.argsort())
        length = inputs["k"].shape[1]
        cuts = plan_cuts(openings.tolist(), length, offset, self.chunk)
        output, weights, velocity, anchor = run_cuts(
            state.weights, state.velocity, state.anchor if offset else None, cuts, inputs
        )
        anchor = weights if anchor is None else anchor
        return output, TitansState(weights, velocity, anchor, (state.offset + length) % self.chunk)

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


def _apply(weights: Tensor, units: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the MLP's pre-activation, activation, norm factor and output for x [B, H, K]."""
    hidden = (x[..., None] * weights[:, :, 0]).sum(-2)
    active = units * F.silu(hidden)
    y = (active[..., None, :] * weights[:, :, 1]).sum(-1)
    scale = (y.square().mean(-1, keepdim=True) + NORM_EPS).rsqrt()
    return hidden, active, scale, y * scale


def _gradient(weights: Tensor, units: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return u [B, H, 2, K, D] in closed form: autograd cannot run under inference mode."""
    hidden, active, scale, normed = _apply(weights, units, k)
    error = k + normed - v
    grad_y = scale * (error - normed * (error * normed).mean(-1, keepdim=True))
    slope = hidden.sigmoid() * (1 + hidden * (1 - hidden.sigmoid()))
    grad_hidden = units * slope * (grad_y[..., None] * weights[:, :, 1]).sum(-2)
    return torch.stack([outer(k, grad_hidden), outer(grad_y, active)], 2)


def titans(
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
    """Run the memory from the initial weights w1 [H, K, D] and w2 [H, D, K]; `mask` covers D.

    `chunk` is part of the model, not a tuning knob: it sets where gradients are taken.
    """
    gates = {"rate": rate, "momentum": momentum, "log_decay": log_decay}
    return Titans(w1, w2, chunk)(mask, state, kernel, PLAIN, q=q, k=k, v=v, **gates)
