"""Titans' long-term memory (Behrouz et al., arXiv 2501.00663), in a form that cannot diverge.

    h(x) = mask * silu(w1ᵀ x) / sqrt(0.36 D)        M(x; W) = x + w2ᵀ h(x)
    u = gradient of ½ |M(k; W°) - v|² at W°, divided by a bound on its curvature
    Z = m Z - (1 - m) r u        W = W₀ + a (W - W₀) + Z        on the open hidden units
    y = M(q; W)

W° is W at the last multiple of `chunk`. W₀ is the given w1, and zero for w2. With the error
e = M(k) - v and h' the slopes of h, the bound is

    FLOOR + |h|² + Σ_d h'[d]² |w2[d]|² + ERROR_WEIGHT |e|²

For |k| ≤ 1 its two middle terms are at least the largest eigenvalue of the Gauss-Newton matrix, so
a step of r removes at most that fraction of an error, whatever the weights have become. The last
term bounds the step itself: |u| ≤ 1 / (2 sqrt(ERROR_WEIGHT)) for any v.

A chunk adds up `chunk` steps taken at one point, and momentum can carry m / (1 - m) more into the
next. r is capped so that all of them together stay under the limit of 2.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus.ops.cpp import step
from proteus.ops.draw import Draw
from proteus.ops.matrix import outer
from proteus.ops.reading import PLAIN, READINGS, Reading, open_gain
from proteus.ops.rule import nonzero_coordinates
from proteus.ops.titans.base import MLPRule, TitansState
from proteus.ops.titans.stable.chunks import ERROR_WEIGHT, FLOOR, inner_step, run_chunks, unit_scale
from proteus.ops.titans.stable.fused import run_fused

MAX_MOMENTUM = 0.9


def max_rate(chunk: int) -> float:
    return 1.6 / (chunk + MAX_MOMENTUM / (1 - MAX_MOMENTUM))


def _backend(kernel: str) -> Any:
    """Import lazily, as Triton may be missing. `torch.compile` cannot trace `import_module`."""
    if kernel == "cpp":
        from proteus.ops.cpp import stable_titans

        return stable_titans
    from proteus.ops.titans.stable import triton

    return triton


class StableTitans(MLPRule):
    readings = READINGS

    def __init__(self, w1: Tensor, chunk: int = 16) -> None:
        super().__init__(w1, chunk)

    def written(self, state: TitansState) -> Tensor:
        moved = state.weights != self.initial_weights().to(state.weights.dtype)
        return super().written(state) | nonzero_coordinates(moved)

    def initial_weights(self) -> Tensor:
        return torch.stack([self.w1, torch.zeros_like(self.w1)], 1)

    def by_value(self, state: TitansState) -> Tensor:
        return self.by_coordinate(state)[:, :, :, 1].movedim(-1, 1)

    def scaled_values(self, inputs: dict[str, Tensor], scale: Tensor) -> dict[str, Tensor]:
        """The MLP is residual, so what it stores is v - k."""
        return inputs | {"v": inputs["k"].lerp(inputs["v"], scale)}

    def renormalized(
        self, inputs: dict[str, Tensor], mask: Tensor
    ) -> tuple[dict[str, Tensor], Callable[[Tensor], Tensor]]:
        """Multiply h by g = sqrt(D / open), and FLOOR by g².

        g then cancels in u if the MLP stores (v - k) / g, so no kernel has to know of it.
        """
        gain = open_gain(mask, inputs["v"].dtype)[:, :, None]
        return self.scaled_values(inputs, 1 / gain), lambda y: inputs["q"].lerp(y, gain)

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
        rate, momentum, log_decay = (x[..., None, None, None] for x in self._capped(**gates))
        is_open = mask[:, None, None, None]
        units = mask[:, None].to(q.dtype) * scale * unit_scale(mask.shape[-1])  # [B, H or 1, D]
        token = (x[:, :, None] for x in (units, k, v))
        active, delta_hidden, delta_y = (
            x[:, :, 0] for x in inner_step(*state.anchor.unbind(2), *token)
        )
        u = torch.stack([outer(k, delta_hidden), outer(delta_y, active)], 2)
        velocity = torch.where(is_open, momentum * state.velocity - rate * u, state.velocity)
        initial = self.initial_weights().to(q.dtype)
        weights = initial + log_decay.exp() * (state.weights - initial) + velocity
        weights = torch.where(is_open, weights, state.weights)
        offset = (state.offset + 1) % self.chunk
        anchor = torch.where(offset.view(-1, 1, 1, 1, 1) == 0, weights, state.anchor)
        hidden = units * F.silu((q[..., None] * weights[:, :, 0]).sum(-2))
        output = q + (hidden[..., None, :] * weights[:, :, 1]).sum(-1)
        return output, TitansState(weights, velocity, anchor, offset)

    def cpp_step(
        self, state: TitansState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, TitansState]:
        w1 = self.w1.to(state.weights.dtype)
        limits = FLOOR, ERROR_WEIGHT, max_rate(self.chunk), MAX_MOMENTUM
        token = (inputs[name] for name in ("q", "k", "v", *self.gates))
        constants = unit_scale(w1.shape[-1]), *limits
        output, weights, velocity = step.stable_titans(constants, mask, w1, *state[:3], *token)
        offsets = [(offset + 1) % self.chunk for offset in state.offset.tolist()]
        offset = torch.tensor(offsets, device="cpu")
        anchor = state.anchor if all(offsets) else weights
        if any(offsets) and not all(offsets):
            anchor = torch.where(offset.view(-1, 1, 1, 1, 1) == 0, weights, state.anchor)
        return output, TitansState(weights, velocity, anchor, offset)

    def _in_step(
        self, state: TitansState, offset: int, openings: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, TitansState]:
        q, k, v = (inputs[name] for name in "qkv")
        is_open = torch.arange(q.shape[1], device=q.device)[:, None] >= openings  # [T, D]
        units = is_open[None, :, None].to(q.dtype) * unit_scale(len(openings))
        if "scale" in inputs:
            units = units * inputs["scale"]
        tokens = (q, k, v, units, *self._capped(**inputs))
        return run_chunks(self.w1.to(q.dtype), state, offset, self.chunk, tokens)

    def _whole_chunks(
        self,
        kernel: str,
        state: TitansState,
        openings: Tensor,
        exact: bool,
        inputs: dict[str, Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (inputs[name] for name in "qkv")
        backend, w1 = _backend(kernel), self.w1.to(q.dtype)
        gates = self._capped(**inputs)
        return run_fused(backend, w1, state, openings, self.chunk, exact, (q, k, v), gates)

    def _capped(
        self, rate: Tensor, momentum: Tensor, log_decay: Tensor, **_: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return (1 - m) r, m and log a."""
        momentum = MAX_MOMENTUM * momentum
        return (1 - momentum) * (max_rate(self.chunk) * rate), momentum, log_decay

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs = draw.qkv() | {
            "v": 4 * draw.vectors(),
            "rate": draw.gate(),
            "momentum": draw.gate(),
            "log_decay": draw.gate(6).log(),
        }
        return inputs, {"w1": draw.normal(draw.heads, draw.dim, draw.width or 2 * draw.dim + 1)}


class SoftStableTitans(StableTitans):
    """For training a learned schedule: the further input `scale` [B, T, H, D] multiplies h."""

    fused = ()  # no kernel has the gradient of `scale`

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs, weights = super().example(draw)
        return inputs | {"scale": draw.vectors(weights["w1"].shape[-1]).sigmoid()}, weights


def stable_titans(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor,
    momentum: Tensor,
    log_decay: Tensor,
    w1: Tensor,
    chunk: int = 16,
    mask: Tensor | None = None,
    state: TitansState | None = None,
    kernel: str = "auto",
    reading: Reading = PLAIN,
) -> tuple[Tensor, TitansState]:
    """Run the memory whose first layer starts as w1 [H, K, D]; `mask` covers D.

    `rate` and `momentum` lie in [0, 1], as fractions of `max_rate(chunk)` and `MAX_MOMENTUM`.
    `chunk` is part of the model, not a tuning knob: it sets where gradients are taken.
    """
    gates = {"rate": rate, "momentum": momentum, "log_decay": log_decay}
    return StableTitans(w1, chunk)(mask, state, kernel, reading, q=q, k=k, v=v, **gates)
