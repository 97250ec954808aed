"""Titans' long-term memory (Behrouz et al., arXiv 2501.00663): an MLP that learns as it reads.

M(x; W) = x + norm(w2ᵀ (mask * silu(w1ᵀ x)))
u = gradient of ½ |M(k; W°) - v|² at W°, the weights at the last multiple of `chunk`
Z = momentum Z - rate u,   W = a W + Z     on the open hidden units
y = M(q; W)
"""

from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError, require_number
from proteus.ops.chunks import opening_tokens
from proteus.ops.matrix import outer
from proteus.ops.rule import Draw, Rule
from proteus.ops.state import group_rows, merge_rows, select_rows
from proteus.ops.titans_chunks import plan_cuts, run_cuts
from proteus.ops.titans_fused import run_fused
from proteus.ops.titans_piece import NORM_EPS


class TitansState(NamedTuple):
    """Each tensor stacks w1 and w2ᵀ, so that a hidden unit is one column of both."""

    weights: Tensor  # [B, H, 2, K, D]: W
    velocity: Tensor  # [B, H, 2, K, D]: Z
    anchor: Tensor  # [B, H, 2, K, D]: W°
    offset: Tensor  # [B]: the tokens seen since W°

    def reorder_units(self, order: Tensor) -> "TitansState":
        weights, velocity, anchor = (x[..., order] for x in self[:3])
        return TitansState(weights, velocity, anchor, self.offset)


class Titans(Rule):
    fused: tuple[str, ...] = ("cpp", "triton")

    def __init__(self, w1: Tensor, w2: Tensor, chunk: int = 16) -> None:
        require_number("chunk", chunk, whole=True, at_least=1)
        if w1.ndim != 3 or w1.shape != w2.mT.shape:
            raise UserError(
                f"w1 is {list(w1.shape)} and w2 is {list(w2.shape)}.",
                "Give [H, K, D] and [H, D, K]: Titans' keys and values have one width.",
            )
        self.w1, self.w2, self.chunk = w1, w2, chunk
        if chunk not in (16, 32, 64):
            self.fused = ()

    def settings(self) -> tuple[int]:
        return (self.chunk,)

    def width(self, inputs: dict[str, Tensor]) -> int:
        return self.w1.shape[-1]

    def start(self, inputs: dict[str, Tensor]) -> TitansState:
        batch = len(inputs["k"])
        weights = torch.stack([self.w1, self.w2.mT], 1).expand(batch, -1, -1, -1, -1)
        offset = weights.new_zeros(batch, dtype=torch.long)
        return TitansState(weights, torch.zeros_like(weights), weights, offset)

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

    def chunked(
        self, state: TitansState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, TitansState]:
        openings = self._openings(state, mask)
        # Rows of a padded batch stand at different places in their chunks and schedules.
        groups = group_rows(torch.cat([state.offset[:, None], openings], 1))
        if len(groups) == 1:
            return self._in_step(state, openings[0], inputs)
        results = [
            self._in_step(
                select_rows(state, rows),
                openings[rows[0]],
                {name: tensor[rows] for name, tensor in inputs.items()},
            )
            for rows in groups
        ]
        return merge_rows(results, groups)

    def cpp(self, dtype: torch.dtype, *arguments: Any, **inputs: Any) -> tuple[Tensor, TitansState]:
        return self._fused(import_module("proteus.ops.cpp.titans"), dtype, *arguments, **inputs)

    def triton(
        self, dtype: torch.dtype, *arguments: Any, **inputs: Any
    ) -> tuple[Tensor, TitansState]:
        return self._fused(import_module("proteus.ops.titans_triton"), dtype, *arguments, **inputs)

    def _fused(
        self,
        backend: Any,
        dtype: torch.dtype,
        state: TitansState,
        mask: Tensor | None,
        **inputs: Tensor,
    ) -> tuple[Tensor, TitansState]:
        """The kernel takes the whole chunks, and the torch form what comes before and after."""
        length, offsets = inputs["k"].shape[1], set(state.offset.tolist())
        before = -min(offsets) % self.chunk
        whole = (length - before) // self.chunk * self.chunk
        if len(offsets) > 1 or whole <= 0:
            return self.chunked(state, mask, **inputs)
        outputs = []
        for begin, end in pairwise(sorted({0, before, before + whole, length})):
            part = (
                inputs if end - begin == length else {n: x[:, begin:end] for n, x in inputs.items()}
            )
            own = None if mask is None else mask[:, begin:end]
            if begin == before:
                where = self._openings(state, own), self.chunk, dtype.itemsize > 2
                output, weights, velocity = run_fused(
                    backend, state.weights, state.velocity, *where, part
                )
                state = TitansState(weights, velocity, weights, state.offset)
            else:
                output, state = self.chunked(state, own, **part)
            outputs.append(output)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1), state

    def _openings(self, state: TitansState, mask: Tensor | None) -> Tensor:
        return opening_tokens(mask, len(state.offset), self.w1.shape[-1], state.offset.device)

    def _in_step(
        self, state: TitansState, openings: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, TitansState]:
        """Run rows that share their offset and their `openings` [D]."""
        if (openings.diff() < 0).any():
            openings, order = openings.sort(stable=True)
            output, state = self._in_step(state.reorder_units(order), openings, inputs)
            return output, state.reorder_units(order.argsort())
        length, offset = inputs["k"].shape[1], int(state.offset[0])
        cuts = plan_cuts(openings.tolist(), length, offset, self.chunk)
        output, weights, velocity, anchor = run_cuts(
            state.weights, state.velocity, state.anchor if offset else None, cuts, inputs
        )
        anchor = weights if anchor is None else anchor
        return output, TitansState(weights, velocity, anchor, (state.offset + length) % self.chunk)

    def by_coordinate(self, state: TitansState) -> Tensor:
        return torch.stack([state.weights, state.velocity, state.anchor], 1)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs = draw.qkv() | {
            "v": draw.vectors(),
            "rate": 0.05 * draw.gate(),
            "momentum": 0.9 * draw.gate(),
            "log_decay": draw.gate(6).log(),
        }
        heads, dim, hidden = draw.heads, draw.dim, 2 * draw.dim + 1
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
    """Run the memory from the start weights w1 [H, K, D] and w2 [H, D, K]; `mask` covers D.

    `chunk` is part of the model, not a tuning knob: it sets where gradients are taken.
    """
    gates = {"rate": rate, "momentum": momentum, "log_decay": log_decay}
    return Titans(w1, w2, chunk)(mask, state, kernel, q=q, k=k, v=v, **gates)
