"""Titans' whole chunks in one kernel, forward and backward: in C++ or in Triton.

A unit that opens at token o of a chunk has no gradient before o, and decays from o on. So of the
coefficients in `titans.layout`, only `kept` depends on the unit, and it has one row for each o.

A backend is a module with `padded`, `saved_like`, `forward` and `backward`. The last two update the
state that they are given in place.
"""

from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus.ops.chunks import zero_padded
from proteus.ops.custom import custom_op
from proteus.ops.first_order import first_order_only
from proteus.ops.titans.layout import chunk_shares, pack_state, unpack_state
from proteus.ops.titans.normed.piece import NORM_EPS


class Problem(NamedTuple):
    q: Tensor  # [B, T, H, K]; these and the state [B*H, 4, D, K] are padded with zeros
    k: Tensor
    v: Tensor
    shares: Tensor  # [B*H, N, 2C + 4, C]
    openings: Tensor  # [B, D]: the token at which each unit opens
    width: int  # K before padding
    exact: bool  # for Triton's matmuls: IEEE float32 if true, else tf32x3

    @property
    def chunks(self) -> int:
        return self.shares.shape[1]


def run_fused(
    backend: Any,
    weights: Tensor,
    velocity: Tensor,
    openings: Tensor,
    chunk: int,
    exact: bool,
    inputs: dict[str, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and the weights and velocity [B, H, 2, K, D] after whole chunks."""
    batch, heads, _, width, units = weights.shape
    wider, more = backend.padded(width) - width, backend.padded(units) - units
    packed = pack_state(weights, velocity, wider, more)
    q, k, v = (zero_padded(inputs[name], wider) for name in "qkv")
    rate, momentum, log_decay = (
        inputs[name].mT.reshape(batch * heads, -1, chunk)
        for name in ("rate", "momentum", "log_decay")
    )
    openings = F.pad(openings, (0, more), value=q.shape[1]).contiguous()
    read, packed = _fused(
        packed,
        q,
        k,
        v,
        chunk_shares(rate, momentum, log_decay),
        openings,
        width,
        exact,
        backend.__name__,
    )
    output = inputs["q"] + _Normed.apply(read[..., :width] if wider else read)
    return output, *unpack_state(packed, weights.shape)


def _saved_like(state: Tensor, *arguments: Any) -> list[Tensor]:
    return [import_module(arguments[-1]).saved_like(state, shares=arguments[3])]


def _forward(keep: bool, state: Tensor, *arguments: Any) -> list[Tensor]:
    (*problem, backend), state = arguments, state.clone()
    read, saved = import_module(backend).forward(Problem(*problem), state, keep)
    return [read, state, saved] if keep else [read, state]


def _backward(
    d_read: Tensor, d_state: Tensor, saved: list[Tensor], _: Tensor, *arguments: Any
) -> list[Tensor]:
    (*problem, backend), d_state = arguments, d_state.clone()
    return [d_state, *import_module(backend).backward(Problem(*problem), saved[0], d_read, d_state)]


_fused = custom_op(
    "titans",
    "Tensor state, Tensor q, Tensor k, Tensor v, Tensor shares",
    "Tensor openings, int width, bool exact, str backend",
    _forward,
    _backward,
    _saved_like,
)


class _Normed(torch.autograd.Function):
    """y / sqrt(mean(y²) + eps), in half of autograd's passes over y."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        squares = torch.linalg.vector_norm(y, dim=-1, keepdim=True).square_()
        scale = (squares / y.shape[-1] + NORM_EPS).rsqrt_()
        ctx.save_for_backward(normed := y * scale, scale)
        return normed

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        normed, scale = ctx.saved_tensors
        along = (grad * normed).mean(-1, keepdim=True)
        return torch.addcmul(grad, normed, along, value=-1).mul_(scale)
