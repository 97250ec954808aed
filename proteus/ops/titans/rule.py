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
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError, require_number
from proteus.ops.arguments import ANY_ARGUMENTS, require_state, require_tensor
from proteus.ops.chunks import opening_tokens
from proteus.ops.cpp import step
from proteus.ops.draw import Draw
from proteus.ops.layout import LAYOUTS, PLAIN, BlockLayout, open_gain
from proteus.ops.matrix import outer
from proteus.ops.rule import Rule, nonzero_coordinates
from proteus.ops.state import group_rows, merge_rows, select_rows
from proteus.ops.titans.chunks import (
    ERROR_WEIGHT,
    FLOOR,
    TitansState,
    inner_step,
    run_chunks,
    unit_scale,
)
from proteus.ops.titans.fused import run_fused

MAX_MOMENTUM = 0.9

# The chunk sizes of each kernel. At 64, Triton's would need more shared memory than an H100 has.
FUSED_CHUNKS = {"cpp": (16, 32, 64), "triton": (16, 32)}


def max_rate(chunk: int) -> float:
    return 1.6 / (chunk + MAX_MOMENTUM / (1 - MAX_MOMENTUM))


class Titans(Rule):
    fused: tuple[str, ...] = tuple(FUSED_CHUNKS)
    has_cpp_step = True
    gates = ("rate", "momentum", "log_decay")
    layouts = LAYOUTS

    def __init__(self, w1: Tensor, chunk: int = 16) -> None:
        require_number("chunk", chunk, whole=True, at_least=1)
        require_tensor("w1", w1)
        if w1.ndim != 3 or not w1.is_floating_point() or not w1.numel():
            raise UserError(f"w1 is {w1.dtype} {list(w1.shape)}.", "Give floats [H, K, D].")
        self.w1, self.chunk = w1, chunk
        self.fused = tuple(name for name in self.fused if chunk in FUSED_CHUNKS[name])

    def initial_weights(self) -> Tensor:
        """Return W₀ as [H, 2, K, D]."""
        return torch.stack([self.w1, torch.zeros_like(self.w1)], 1)

    def start(self, inputs: dict[str, Tensor]) -> TitansState:
        batch = len(inputs["k"])
        weights = self.initial_weights().expand(batch, -1, -1, -1, -1)
        offset = weights.new_zeros(batch, dtype=torch.long)
        return TitansState(weights, torch.zeros_like(weights), weights, offset)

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

    # Blocks.

    def width(self, inputs: dict[str, Tensor]) -> int:
        return self.w1.shape[-1]

    def by_coordinate(self, state: TitansState) -> Tensor:
        return torch.stack([state.weights, state.velocity, state.anchor], 1)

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

    # The checks of a call.

    def check(self, inputs: dict[str, Tensor], state: TitansState | None) -> None:
        (heads, dim, units), v = self.w1.shape, inputs["v"]
        require_tensor("w1", self.w1, v.device)
        if inputs["k"].shape[2:] != (heads, dim) or v.shape[2:] != (heads, dim):
            raise UserError(
                f"The memory is {list(self.w1.shape)}.",
                f"Give q, k and v as [B, T, {heads}, {dim}].",
            )
        if state is not None:
            shapes = dict.fromkeys(TitansState._fields, (v.shape[0], heads, 2, dim, units))
            require_state(state, {**shapes, "offset": v.shape[:1]}, TitansState)
            require_tensor("The state's offset", state.offset, v.device)
            if state.offset.is_floating_point() or state.offset.dtype == torch.bool:
                raise UserError(f"The state's offset is {state.offset.dtype}.", "Give integers.")

    def written(self, state: TitansState) -> Tensor:
        stale = nonzero_coordinates(state.anchor != state.weights)
        offset = state.offset
        if ((offset < 0) | (offset >= self.chunk) | ((offset == 0) & stale.any(1))).any():
            raise UserError(
                f"The state's offsets {offset.tolist()} do not fit chunk={self.chunk}.",
                f"At offset 0 the anchor equals the weights; {ANY_ARGUMENTS}",
            )
        moved = state.weights != self.initial_weights().to(state.weights.dtype)
        return stale | nonzero_coordinates(state.velocity) | nonzero_coordinates(moved)

    # The fast forms.

    def chunked(
        self, state: TitansState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, TitansState]:
        openings = self._openings(state, mask)
        # Rows of a padded batch are at different positions in their chunks and schedules.
        groups = group_rows(torch.cat([state.offset[:, None], openings], 1))
        if len(groups) == 1:
            return self._in_step(state, int(state.offset[0]), openings[0], inputs)
        results = [
            self._in_step(
                select_rows(state, rows),
                int(state.offset[rows[0]]),
                openings[rows[0]],
                {name: tensor[rows] for name, tensor in inputs.items()},
            )
            for rows in groups
        ]
        return merge_rows(results, groups)

    def _in_step(
        self, state: TitansState, offset: int, openings: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, TitansState]:
        """Run the torch form on batch rows that have the same `offset` and `openings` [D]."""
        q, k, v = (inputs[name] for name in "qkv")
        is_open = torch.arange(q.shape[1], device=q.device)[:, None] >= openings  # [T, D]
        units = is_open[None, :, None].to(q.dtype) * unit_scale(len(openings))
        if "scale" in inputs:
            units = units * inputs["scale"]
        tokens = (q, k, v, units, *self._capped(**inputs))
        return run_chunks(self.w1.to(q.dtype), state, offset, self.chunk, tokens)

    def run_from_start(
        self,
        kernel: str,
        state: TitansState,
        mask: Tensor | None,
        inputs: dict[str, Tensor],
        given: torch.dtype,
    ) -> tuple[Tensor, TitansState]:
        """Every offset is zero, so rows with one mask need no grouping and no host-device sync."""
        if kernel in ("reference", "cpp_step") or (mask is not None and len(mask) > 1):
            return self.run(kernel, state, mask, inputs, given)
        length = inputs["k"].shape[1]
        whole = 0 if kernel == "torch" else length - length % self.chunk
        outputs = []
        with torch.autocast(inputs["v"].device.type, enabled=False):
            if whole > 0:
                own, part = _tokens(mask, inputs, 0, whole)
                output, state = self._on_kernel(kernel, given, state, own, part)
                outputs.append(output)
            if whole < length:
                own, part = _tokens(mask, inputs, whole, length)
                output, state = self._in_step(state, 0, self._openings(state, own)[0], part)
                outputs.append(output)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), state

    def cpp(
        self, dtype: torch.dtype, state: TitansState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, TitansState]:
        return self._fused("cpp", dtype, state, mask, inputs)

    def triton(
        self, dtype: torch.dtype, state: TitansState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, TitansState]:
        return self._fused("triton", dtype, state, mask, inputs)

    def cpp_step(
        self, state: TitansState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, TitansState]:
        if not isinstance(state, TitansState):
            raise step.Unfit
        qkv = inputs["q"], inputs["k"], inputs["v"]
        gates = inputs["rate"], inputs["momentum"], inputs["log_decay"]
        w1 = self.w1 if self.w1.dtype is qkv[2].dtype else self.w1.to(qkv[2].dtype)
        limits = FLOOR, ERROR_WEIGHT, max_rate(self.chunk), MAX_MOMENTUM
        constants = unit_scale(w1.shape[-1]), *limits
        output, weights, velocity, offset = step.titans(
            constants, self.chunk, w1, state, mask, qkv, gates
        )
        offsets = offset.tolist()
        anchor = state.anchor if all(offsets) else weights
        if any(offsets) and not all(offsets):
            anchor = torch.where(offset.view(-1, 1, 1, 1, 1) == 0, weights, state.anchor)
        return output, TitansState(weights, velocity, anchor, offset)

    def settings(self) -> tuple[int]:
        return (self.chunk,)

    @classmethod
    def with_settings(cls, *settings: int) -> "Titans":
        weights = cls.example(Draw(1, 1, 1, 1, torch.Generator()))[1]
        return cls(**weights, chunk=settings[0])

    def _fused(
        self,
        kernel: str,
        dtype: torch.dtype,
        state: TitansState,
        mask: Tensor | None,
        inputs: dict[str, Tensor],
    ) -> tuple[Tensor, TitansState]:
        """The kernel takes the whole chunks, and the torch form what comes before and after."""
        length, offsets = inputs["k"].shape[1], set(state.offset.tolist())
        before = -min(offsets) % self.chunk
        whole = (length - before) // self.chunk * self.chunk
        if len(offsets) > 1 or whole <= 0:
            return self.chunked(state, mask, **inputs)
        outputs = []
        for begin, end in pairwise(sorted({0, before, before + whole, length})):
            own, part = _tokens(mask, inputs, begin, end)
            if begin == before:
                output, state = self._on_kernel(kernel, dtype, state, own, part)
            else:
                output, state = self.chunked(state, own, **part)
            outputs.append(output)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), state

    def _on_kernel(
        self,
        kernel: str,
        dtype: torch.dtype,
        state: TitansState,
        mask: Tensor | None,
        inputs: dict[str, Tensor],
    ) -> tuple[Tensor, TitansState]:
        q, k, v = (inputs[name] for name in "qkv")
        output, weights, velocity = run_fused(
            kernel,
            self.w1.to(q.dtype),
            state,
            self._openings(state, mask),
            self.chunk,
            exact=dtype.itemsize > 2,
            qkv=(q, k, v),
            gates=self._capped(**inputs),
        )
        return output, TitansState(weights, velocity, weights, torch.zeros_like(state.offset))

    def _openings(self, state: TitansState, mask: Tensor | None) -> Tensor:
        return opening_tokens(mask, len(state.offset), self.w1.shape[-1], state.offset.device)


class SoftTitans(Titans):
    """For training a learned schedule: the further input `scale` [B, T, H, D] multiplies h."""

    fused = ()  # no kernel has the gradient of `scale`
    has_cpp_step = False

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs, weights = super().example(draw)
        return inputs | {"scale": draw.vectors(weights["w1"].shape[-1]).sigmoid()}, weights


def titans(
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
    layout: BlockLayout = PLAIN,
) -> tuple[Tensor, TitansState]:
    """Run the memory whose first layer starts as w1 [H, K, D]; `mask` covers D.

    `rate` and `momentum` lie in [0, 1], as fractions of `max_rate(chunk)` and `MAX_MOMENTUM`.
    `chunk` is part of the model, not a tuning knob: it sets where gradients are taken.
    """
    gates = {"rate": rate, "momentum": momentum, "log_decay": log_decay}
    return Titans(w1, chunk)(mask, state, kernel, layout, q=q, k=k, v=v, **gates)


def _tokens(
    mask: Tensor | None, inputs: dict[str, Tensor], begin: int, end: int
) -> tuple[Tensor | None, dict[str, Tensor]]:
    if end - begin == inputs["k"].shape[1]:  # a slice's backward pass would copy
        return mask, inputs
    part = {name: x[:, begin:end] for name, x in inputs.items()}
    return None if mask is None else mask[:, begin:end], part
