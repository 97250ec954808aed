"""What both forms of Titans share: the state, and how a sequence is cut up for their kernels."""

from abc import abstractmethod
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common.errors import UserError, require_number
from proteus.ops.arguments import ANY_ARGUMENTS, require_state, require_tensor
from proteus.ops.chunks import opening_tokens
from proteus.ops.draw import Draw
from proteus.ops.rule import Rule, nonzero_coordinates
from proteus.ops.state import group_rows, merge_rows, select_rows

# The chunk sizes of each kernel. At 64, Triton's would need more shared memory than an H100 has.
FUSED_CHUNKS = {"cpp": (16, 32, 64), "triton": (16, 32)}


class TitansState(NamedTuple):
    """Each tensor stacks w1 and w2ᵀ, so that a hidden unit is one column of both."""

    weights: Tensor  # [B, H, 2, K, D]: W
    velocity: Tensor  # [B, H, 2, K, D]: Z
    anchor: Tensor  # [B, H, 2, K, D]: W°
    offset: Tensor  # [B]: the tokens seen since W°

    def reorder_units(self, order: Tensor) -> "TitansState":
        weights, velocity, anchor = (x[..., order] for x in self[:3])
        return TitansState(weights, velocity, anchor, self.offset)


class MLPRule(Rule):
    """A rule whose state is a two-layer MLP, with gradients taken once every `chunk` tokens."""

    fused: tuple[str, ...] = tuple(FUSED_CHUNKS)
    gates = ("rate", "momentum", "log_decay")

    def __init__(self, w1: Tensor, chunk: int) -> None:
        require_number("chunk", chunk, whole=True, at_least=1)
        require_tensor("w1", w1)
        if w1.ndim != 3 or not w1.is_floating_point() or not w1.numel():
            raise UserError(f"w1 is {w1.dtype} {list(w1.shape)}.", "Give floats [H, K, D].")
        self.w1, self.chunk = w1, chunk
        self.fused = tuple(name for name in self.fused if chunk in FUSED_CHUNKS.get(name, [chunk]))

    @abstractmethod
    def initial_weights(self) -> Tensor:
        """Return [H, 2, K, D]."""

    @abstractmethod
    def _in_step(
        self, state: TitansState, offset: int, openings: Tensor, inputs: dict[str, Tensor]
    ) -> tuple[Tensor, TitansState]:
        """Run the torch form on batch rows that have the same `offset` and `openings` [D]."""

    @abstractmethod
    def _whole_chunks(
        self,
        kernel: str,
        state: TitansState,
        openings: Tensor,
        exact: bool,
        inputs: dict[str, Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, weights and velocity of a fused kernel, for `openings` [B, D]."""

    def settings(self) -> tuple[int]:
        return (self.chunk,)

    @classmethod
    def with_settings(cls, *settings: Any) -> "MLPRule":
        weights = cls.example(Draw(1, 1, 1, 1, torch.Generator()))[1]
        return cls(**weights, chunk=settings[0])

    def width(self, inputs: dict[str, Tensor]) -> int:
        return self.w1.shape[-1]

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
        return stale | nonzero_coordinates(state.velocity)

    def start(self, inputs: dict[str, Tensor]) -> TitansState:
        batch = len(inputs["k"])
        weights = self.initial_weights().expand(batch, -1, -1, -1, -1)
        offset = weights.new_zeros(batch, dtype=torch.long)
        return TitansState(weights, torch.zeros_like(weights), weights, offset)

    def by_coordinate(self, state: TitansState) -> Tensor:
        return torch.stack([state.weights, state.velocity, state.anchor], 1)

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

    def cpp(self, *arguments: Any, **inputs: Any) -> tuple[Tensor, TitansState]:
        return self._fused("cpp", *arguments, **inputs)

    def triton(self, *arguments: Any, **inputs: Any) -> tuple[Tensor, TitansState]:
        return self._fused("triton", *arguments, **inputs)

    def _fused(
        self,
        kernel: str,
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
        output, weights, velocity = self._whole_chunks(
            kernel, state, self._openings(state, mask), dtype.itemsize > 2, inputs
        )
        return output, TitansState(weights, velocity, weights, torch.zeros_like(state.offset))

    def _openings(self, state: TitansState, mask: Tensor | None) -> Tensor:
        return opening_tokens(mask, len(state.offset), self.w1.shape[-1], state.offset.device)


def _tokens(
    mask: Tensor | None, inputs: dict[str, Tensor], begin: int, end: int
) -> tuple[Tensor | None, dict[str, Tensor]]:
    if end - begin == inputs["k"].shape[1]:  # a slice's backward pass would copy
        return mask, inputs
    part = {name: x[:, begin:end] for name, x in inputs.items()}
    return None if mask is None else mask[:, begin:end], part
