"""Titans' whole chunks in one kernel, forward and backward: in C++ or in Triton.

`titans.chunks` has the equations. Decay does not change a locked unit, which is still at W₀, so
one row of `kept` serves every unit.

A backend is a module with `padded`, `saved_like`, `forward` and `backward`. The last two update the
state that they are given in place.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus.ops.chunks import zero_padded
from proteus.ops.custom import custom_op
from proteus.ops.titans.chunks import ERROR_WEIGHT, FLOOR, TitansState, chunk_shares, unit_scale


class Problem(NamedTuple):
    q: Tensor  # [B, T, H, K]; these, `initial` and the state [B*H, 4, D, K] are padded with zeros
    k: Tensor
    v: Tensor
    shares: Tensor  # [B*H, N, C + 5, C]
    initial: Tensor  # [H, D, K]: W₀ of the first layer
    openings: Tensor  # [B, D]: the token at which each unit opens
    constants: Tensor  # the units' scale, FLOOR and ERROR_WEIGHT
    exact: bool  # for Triton's matmuls: IEEE float32 if true, else tf32x3

    @property
    def chunks(self) -> int:
        return self.shares.shape[1]


def run_fused(
    kernel: str,
    w1: Tensor,
    state: TitansState,
    openings: Tensor,
    chunk: int,
    exact: bool,
    qkv: tuple[Tensor, Tensor, Tensor],
    gates: tuple[Tensor, Tensor, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and the weights and velocity [B, H, 2, K, D] after whole chunks."""
    backend = _backend(kernel)
    batch, heads, _, width, units = state.weights.shape
    wider, more = backend.padded(width) - width, backend.padded(units) - units
    packed = zero_padded(torch.stack([state.weights, state.velocity], 3).mT, wider, more)
    rate, momentum, log_decay = (x.mT.reshape(batch * heads, -1, chunk) for x in gates)
    output, packed = _fused(
        packed.view(-1, 4, *packed.shape[-2:]),  # [B*H, 4, D, K]: w1, z1, w2 and z2
        *(zero_padded(x, wider) for x in qkv),
        chunk_shares(rate, momentum, log_decay).contiguous(),
        zero_padded(w1.mT, wider, more),
        F.pad(openings, (0, more), value=qkv[0].shape[1]).contiguous(),
        units,
        exact,
        backend.__name__,
    )
    unpacked = packed.view(batch, heads, 2, 2, *packed.shape[-2:])[..., :units, :width].mT
    weights, velocity = unpacked.unbind(3)
    return output[..., :width] if wider else output, weights, velocity


def _backend(kernel: str) -> ModuleType:
    """Import lazily, as Triton may be missing. `torch.compile` cannot trace `import_module`."""
    if kernel == "cpp":
        from proteus.ops.cpp import titans

        return titans
    from proteus.ops.titans import triton

    return triton


@cache  # a host-to-device copy would synchronize on every call
def _constants(units: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([unit_scale(units), FLOOR, ERROR_WEIGHT], dtype=dtype, device=device)


def _problem(arguments: tuple[Any, ...]) -> tuple[ModuleType, Problem]:
    *tensors, units, exact, backend = arguments
    constants = _constants(units, tensors[0].dtype, tensors[0].device)
    return import_module(backend), Problem._make([*tensors, constants, exact])


def _saved_like(state: Tensor, *arguments: Any) -> list[Tensor]:
    return import_module(arguments[-1]).saved_like(state, shares=arguments[3])


def _forward(keep: bool, state: Tensor, *arguments: Any) -> list[Tensor]:
    (backend, problem), state = _problem(arguments), state.clone()
    output, saved = backend.forward(problem, state, keep)
    return [output, state, *saved]


def _backward(
    d_output: Tensor, d_state: Tensor, saved: list[Tensor], _: Tensor, *arguments: Any
) -> list[Tensor]:
    (backend, problem), d_state = _problem(arguments), d_state.clone()
    d_tokens = [torch.empty_like(problem.q) for _ in "qkv"]
    d_shares, d_initial = torch.zeros_like(problem.shares), torch.zeros_like(d_state[:, 0])
    backend.backward(problem, saved, d_state, (d_output, *d_tokens, d_shares, d_initial))
    return [d_state, *d_tokens, d_shares, d_initial.view(-1, *problem.initial.shape).sum(0)]


_fused = custom_op(
    "titans",
    "Tensor state, Tensor q, Tensor k, Tensor v, Tensor shares, Tensor initial",
    "Tensor openings, int units, bool exact, str backend",
    _forward,
    _backward,
    _saved_like,
)
