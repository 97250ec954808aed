"""The base classes that connect the built-in matrix rules to the C++ and fla kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from proteus.ops.arguments import require_state
from proteus.ops.cpp import step
from proteus.ops.cpp.matrix import recur
from proteus.ops.matrix import mask_keys
from proteus.ops.rule import MatrixRule, nonzero_coordinates


class FlaMatrixRule(MatrixRule):
    """A rule whose `fla_kernel` is a function in `proteus.ops.fla`."""

    fused: tuple[str, ...] = ("fla",)
    gates: tuple[str, ...] = ("log_decay", "beta")
    fla_takes_as_given = ("q", "k", "v", "p")
    fla_kernel: Callable[..., tuple[Tensor, Tensor]]

    def check(self, inputs: dict[str, Tensor], state: Tensor | None) -> None:
        if state is not None:
            batch, _, heads, key_dim = inputs["k"].shape
            require_state(state, {"matrix": (batch, heads, key_dim, inputs["v"].shape[3])}, Tensor)

    def written(self, state: Tensor) -> Tensor:
        return nonzero_coordinates(state.mT)

    def fla(
        self, dtype: torch.dtype, state: Tensor, mask: Tensor | None, k: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.fla_kernel(state, k=mask_keys(k, mask), dtype=dtype, **inputs)


class FusedMatrixRule(FlaMatrixRule):
    """A rule that the C++ kernel `recur` implements too."""

    fused = ("cpp", "fla")
    has_cpp_step = True

    def cpp(
        self, _: torch.dtype, state: Tensor, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        return recur(state, mask, **inputs)

    def cpp_step(self, state: Tensor, mask: Tensor | None, **inputs: Any) -> tuple[Tensor, Tensor]:
        if "beta" in inputs and "p" not in inputs:  # DeltaNet, gated or not
            return step.matrix(state, mask, p=inputs["k"], decays_error=True, **inputs)
        return step.matrix(state, mask, **inputs)
