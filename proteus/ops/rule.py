"""What every memory rule is made of, and how a call reaches the right form of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from proteus.ops.kernels import choose, require_kernel
from proteus.ops.state import map_state


@dataclass
class Draw:
    """Seeded float64 inputs of one size, from which a rule builds its example."""

    batch: int
    length: int
    heads: int
    dim: int
    generator: torch.Generator

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def vectors(self, dim: int | None = None) -> Tensor:
        """Return [B, T, H, dim] from N(0, 1)."""
        return self.normal(self.batch, self.length, self.heads, dim or self.dim)

    def unit_vectors(self) -> Tensor:
        """Return [B, T, H, dim] of length 1."""
        return F.normalize(self.vectors(), dim=-1)

    def gate(self, bias: float = 0.0) -> Tensor:
        """Return [B, T, H] in (0, 1), around sigmoid(bias)."""
        return (self.normal(self.batch, self.length, self.heads) + bias).sigmoid()

    def qkv(self) -> dict[str, Tensor]:
        """Return queries, keys, and values of another width, which catches swapped axes."""
        return {"q": self.unit_vectors(), "k": self.unit_vectors(), "v": self.vectors(self.dim + 3)}


class Rule(ABC):
    """A recurrent memory: its definition for one token, and a chunk-parallel form of the same.

    Both forms take the state, the mask and then the per-token inputs by name, and return the
    output and the new state. They get float32 or float64, with autocast off.
    `proteus.contract` holds them to one another.
    """

    # step(state, mask [B or 1, width], q [B, H, K], ...): the definition and the decode step.
    step: Callable[..., tuple[Tensor, Any]]
    # chunked(state, mask [B or 1, T, width] or None, q [B, T, H, K], ...): what training runs.
    chunked: Callable[..., tuple[Tensor, Any]]
    # Its kernels of `kernels.FUSED`: methods by those names, which take a dtype before the rest.
    fused: tuple[str, ...] = ()

    @abstractmethod
    def start(self, inputs: dict[str, Tensor]) -> Any:
        """Return the state before the first token."""

    @abstractmethod
    def by_coordinate(self, state: Any) -> Tensor:
        """Return the part of `state` that blocks divide, as [B, ..., width]."""

    @classmethod
    @abstractmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return typical per-token inputs, and the tensors that the constructor takes."""

    def width(self, inputs: dict[str, Tensor]) -> int:
        """Return how many coordinates the mask covers."""
        return inputs["k"].shape[-1]

    # Tracing would unroll the loop over chunks, hundreds of times at a real context.
    @torch.compiler.disable
    def __call__(
        self,
        mask: Tensor | None = None,
        state: Any = None,
        kernel: str = "auto",
        **inputs: Tensor,
    ) -> tuple[Tensor, Any]:
        require_kernel(kernel)
        v = inputs["v"]
        self._check_shapes(inputs, mask)
        dtype = torch.promote_types(v.dtype, torch.float32)
        inputs = {name: tensor.to(dtype) for name, tensor in inputs.items()}
        if mask is not None:
            mask = (mask if mask.ndim == 3 else mask[None]).to(v.device)
        state = self.start(inputs) if state is None else state
        state = map_state(lambda part: part.to(dtype) if part.is_floating_point() else part, state)
        if v.shape[1] == 0:
            return v, state
        kernel = "reference" if v.shape[1] == 1 else choose(self, kernel, v, Draw)
        output, state = self.run(kernel, state, mask, inputs, v.dtype)
        return output.to(v.dtype), state

    def run(
        self,
        kernel: str,
        state: Any,
        mask: Tensor | None,
        inputs: dict[str, Tensor],
        given: torch.dtype,
    ) -> tuple[Tensor, Any]:
        """`given` is the dtype of the caller's values, which a fused kernel may compute in."""
        with torch.autocast(inputs["v"].device.type, enabled=False):
            if kernel == "reference":
                return self._token_by_token(state, mask, inputs)
            if kernel == "torch":
                return self.chunked(state, mask, **inputs)
            return getattr(self, kernel)(given, state, mask, **inputs)

    def settings(self) -> tuple[Any, ...]:
        """Return what, besides the values' width, a fused kernel is compiled for."""
        return ()

    def _token_by_token(
        self, state: Any, mask: Tensor | None, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, Any]:
        if mask is None:
            v = inputs["v"]
            mask = v.new_ones(1, v.shape[1], self.width(inputs), dtype=torch.bool)
        outputs = []
        columns = (tensor.unbind(1) for tensor in inputs.values())
        for is_open, *token in zip(mask.unbind(1), *columns, strict=True):
            output, state = self.step(state, is_open, **dict(zip(inputs, token, strict=True)))
            outputs.append(output)
        return torch.stack(outputs, 1), state

    def _check_shapes(self, inputs: dict[str, Tensor], mask: Tensor | None) -> None:
        v = inputs["v"]
        if v.ndim != 4 or any(tensor.shape[:3] != v.shape[:3] for tensor in inputs.values()):
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
            raise UserError(f"The shapes disagree: {shapes}.", "All must begin with [B, T, H].")
        keys = {inputs[name].shape for name in ("q", "k", "p") if name in inputs}
        if len(keys) > 1:
            raise UserError(
                f"The keys' shapes disagree: {sorted(map(list, keys))}.",
                "q, k and p are [B, T, H, K].",
            )
        shape = (v.shape[1], self.width(inputs))
        allowed = (shape, (1, *shape), (v.shape[0], *shape))
        if mask is not None and (mask.dtype != torch.bool or mask.shape not in allowed):
            raise UserError(
                f"The mask is {mask.dtype} {list(mask.shape)}.",
                f"Give torch.bool {list(shape)}, with or without a leading batch axis.",
            )


class MatrixRule(Rule):
    """A rule whose state is one matrix S [B, H, K, V], zero at the start, with blocks along K.

    Locked rows are zero, so an ordinary chunk-parallel form is exact once the written keys are
    masked.
    """

    def start(self, inputs: dict[str, Tensor]) -> Any:
        batch, _, heads, key_dim = inputs["k"].shape
        return inputs["k"].new_zeros(batch, heads, key_dim, inputs["v"].shape[-1])

    def by_coordinate(self, state: Any) -> Tensor:
        return state.mT
