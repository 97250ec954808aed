"""The base classes of the memory rules, which check a call and dispatch it to a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from proteus.ops.arguments import require_inputs, require_mask, require_only_opens, require_tensor
from proteus.ops.cpp.step import Unfit
from proteus.ops.draw import Draw
from proteus.ops.kernels import FUSED, choose, has_fused_step, require_kernel, wants_fused_step
from proteus.ops.layout import LAYOUTS, PLAIN, BlockLayout, keep_length, open_scale
from proteus.ops.state import map_state, state_tensors


class Rule(ABC):
    """A recurrent memory: its definition for one token, and a chunk-parallel form of the same.

    Both forms take the state, the mask and then the per-token inputs by name, and return the
    output and the new state. They get float32 or float64, with autocast off.
    `proteus.contract` checks that they agree.
    """

    # step(state, mask [B or 1, width], q [B, H, K], ...): the definition and the decode step.
    step: Callable[..., tuple[Tensor, Any]]
    # chunked(state, mask [B or 1, T, width] or None, q [B, T, H, K], ...): what training runs.
    chunked: Callable[..., tuple[Tensor, Any]]
    # Its kernels, from `kernels.FUSED`. Each is a method of a dtype and `chunked`'s arguments.
    fused: tuple[str, ...] = ()
    # cpp_step(state, mask [B or 1, 1, width] or None, q [B, 1, H, K], ...): `step`, fused in C++.
    # It raises `Unfit` for any arguments that it cannot take as they are.
    cpp_step: Callable[..., tuple[Tensor, Any]]
    has_cpp_step = False
    # The inputs that are not upcast for the `fla` kernel, which would only cast them down again.
    fla_takes_as_given: tuple[str, ...] = ()
    # The inputs that must be [B, T, H].
    gates: tuple[str, ...] = ()
    # The block layouts that it supports. Blocks of values or heads need `by_value`.
    layouts: tuple[BlockLayout, ...] = (PLAIN,)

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

    def width_along(self, axis: str, inputs: dict[str, Tensor]) -> int:
        if axis == "keys":
            return self.width(inputs)
        return inputs["v"].shape[2 if axis == "heads" else 3]

    def by_value(self, state: Any) -> Tensor:
        """Return the part of `state` that holds the values, and starts at zero: [B, ..., H, V]."""
        raise NotImplementedError

    def along(self, axis: str, state: Any) -> Tensor:
        """Return the part of `state` that blocks along `axis` divide, as [B, ..., width]."""
        if axis == "keys":
            return self.by_coordinate(state)
        return self.by_value(state).mT if axis == "heads" else self.by_value(state)

    def scaled_values(self, inputs: dict[str, Tensor], scale: Tensor) -> dict[str, Tensor]:
        """Return inputs whose stored values are multiplied by `scale`, which broadcasts to v."""
        return inputs | {"v": inputs["v"] * scale}

    def renormalized(
        self, inputs: dict[str, Tensor], mask: Tensor
    ) -> tuple[dict[str, Tensor], Callable[[Tensor], Tensor]]:
        """Return the inputs for renormalized blocks of keys, and a transform of the output."""
        keys = {name: keep_length(inputs[name], mask) for name in "qkp" if name in inputs}
        return inputs | keys, _unchanged

    def check(self, inputs: dict[str, Tensor], state: Any) -> None:
        """Refuse weights, or a state that is not None, that do not fit the inputs."""
        return

    def written(self, state: Any) -> Tensor | None:
        """Return bool [B, width]: the coordinates that a mask may no longer lock, if known.

        It raises an error for a state that only the token-by-token form can continue from.
        """
        return None

    def __call__(
        self,
        mask: Tensor | None = None,
        state: Any = None,
        kernel: str = "auto",
        layout: BlockLayout = PLAIN,
        **inputs: Tensor,
    ) -> tuple[Tensor, Any]:
        if result := self._decoded(mask, state, kernel, layout, inputs):
            return result
        return self._call_untraced(mask, state, kernel, layout, inputs, False)

    def scheduled(
        self,
        mask: Tensor | None = None,
        state: Any = None,
        kernel: str = "auto",
        layout: BlockLayout = PLAIN,
        **inputs: Tensor,
    ) -> tuple[Tensor, Any]:
        """`__call__` for a layer, whose mask comes from a schedule and so never locks again.

        For one token, or with no state, it needs no host-device sync, and `torch.compile`
        keeps the decode step or a fused kernel in its graph.
        """
        if result := self._decoded(mask, state, kernel, layout, inputs):
            return result
        v, from_start = inputs["v"], state is None
        is_traced = torch.compiler.is_dynamo_compiling() and (
            v.shape[1] == 1 or (from_start and choose(self, kernel, inputs, v.dtype) in FUSED)
        )
        if is_traced:
            return self._call(mask, state, kernel, layout, inputs, from_start)
        return self._call_untraced(mask, state, kernel, layout, inputs, from_start)

    def _decoded(
        self,
        mask: Tensor | None,
        state: Any,
        kernel: str,
        layout: BlockLayout,
        inputs: dict[str, Tensor],
    ) -> tuple[Tensor, Any] | None:
        """Return `cpp_step`'s result, if it takes the arguments as they are.

        It looks at each of them itself, and `_call`'s checks would take longer than a small step.
        """
        if state is None or layout != PLAIN or not has_fused_step(self, kernel, inputs):
            return None
        try:
            return self.cpp_step(state, mask, **inputs)
        except Unfit:
            return None

    def _call(
        self,
        mask: Tensor | None,
        state: Any,
        kernel: str,
        layout: BlockLayout,
        inputs: dict[str, Tensor],
        from_start: bool,
    ) -> tuple[Tensor, Any]:
        """With `from_start`, there is no state and the mask only opens, so neither is checked."""
        require_kernel(kernel)
        mask = self._checked(inputs, mask, state, layout)
        given, is_continued = inputs["v"], state is not None
        if not (given.numel() and self.width(inputs)):
            kernel = "reference"
        elif given.shape[1] == 1:
            kernel = "cpp_step" if given.is_cpu and wants_fused_step(self, kernel) else "reference"
        else:
            kernel = choose(self, kernel, inputs, given.dtype)
        narrow = self.fla_takes_as_given if kernel == "fla" and layout == PLAIN else ()
        inputs, state = self._widened(inputs, state, narrow)
        if given.shape[1] == 0:
            return inputs["v"].to(given.dtype), state
        is_checked = not from_start and not given.is_meta and given.shape[1] > 1
        finish: Callable[[Tensor], Tensor] = _unchanged
        if mask is not None and layout.axis != "keys":
            if is_checked:
                why = f"blocks of {layout.axis} need this on any kernel."
                require_only_opens(mask, nonzero_coordinates(self.along(layout.axis, state)), why)
            inputs, mask = self._with_locked_values(inputs, mask, layout), None
        elif mask is not None and layout.renormalize:
            inputs, finish = self.renormalized(inputs, mask)
        if kernel != "reference" and is_checked:
            written = self.written(state) if is_continued else None
            if mask is not None:
                require_only_opens(mask, written)
        run = self.run_from_start if from_start else self.run
        output, state = run(kernel, state, mask, inputs, given.dtype)
        return finish(output).to(given.dtype), state

    # Tracing would unroll the loop over chunks, hundreds of times at a real context.
    _call_untraced = torch.compiler.disable(_call)

    def run(
        self,
        kernel: str,
        state: Any,
        mask: Tensor | None,
        inputs: dict[str, Tensor],
        given: torch.dtype,
    ) -> tuple[Tensor, Any]:
        """`given` is the dtype of the caller's values, which a fused kernel may compute in."""
        if kernel == "cpp_step":
            state, mask = map_state(Tensor.contiguous, (state, mask))
            inputs = {name: x.contiguous() for name, x in inputs.items()}
            if result := self._decoded(mask, state, "cpp", PLAIN, inputs):
                return result
            kernel = "reference"
        with torch.autocast(inputs["v"].device.type, enabled=False):
            if kernel == "reference":
                return self._token_by_token(state, mask, inputs)
            if kernel == "torch":
                return self.chunked(state, mask, **inputs)
            return getattr(self, kernel)(given, state, mask, **inputs)

    def run_from_start(
        self,
        kernel: str,
        state: Any,
        mask: Tensor | None,
        inputs: dict[str, Tensor],
        given: torch.dtype,
    ) -> tuple[Tensor, Any]:
        """`run` from the initial state. A rule may override it with a faster path."""
        return self.run(kernel, state, mask, inputs, given)

    def settings(self) -> tuple[int, ...]:
        """Return what, besides the widths, a fused kernel is compiled for."""
        return ()

    @classmethod
    def with_settings(cls, *settings: int) -> "Rule":
        """Return a rule with these `settings` and any weights, on which to check its kernels."""
        return cls()

    def _with_locked_values(
        self, inputs: dict[str, Tensor], mask: Tensor, layout: BlockLayout
    ) -> dict[str, Tensor]:
        """Return inputs that write nothing to the locked values or heads, with no further mask."""
        v = inputs["v"]
        if layout.axis == "heads":
            return self.scaled_values(inputs, mask[..., None].to(v.dtype))
        scale = open_scale(mask, layout.renormalize, v.dtype)
        return self.scaled_values(inputs, scale[:, :, None])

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

    def _checked(
        self, inputs: dict[str, Tensor], mask: Tensor | None, state: Any, layout: BlockLayout
    ) -> Tensor | None:
        """Return the mask as every form takes it, or refuse the arguments."""
        if layout not in self.layouts:
            raise UserError(
                f"{type(self).__name__} does not take {layout}.",
                f"Choose from: {', '.join(map(str, self.layouts))}.",
            )
        require_inputs(inputs, self.gates)
        self.check(inputs, state)
        v = inputs["v"]
        if mask is not None:
            require_mask(mask, v.shape[0], v.shape[1], self.width_along(layout.axis, inputs))
            require_tensor("mask", mask, v.device if mask.is_meta else None)
            mask = (mask if mask.ndim == 3 else mask[None]).to(v.device)
        return mask

    def _widened(
        self, inputs: dict[str, Tensor], state: Any, but: tuple[str, ...]
    ) -> tuple[dict[str, Tensor], Any]:
        """Return the inputs and a state in float32, or in float64 if the values are."""
        v = inputs["v"]
        dtype = torch.promote_types(v.dtype, torch.float32)

        def widen(x: Tensor) -> Tensor:
            return x if x.dtype == dtype else x.to(dtype)

        inputs = {n: (x if n in but else widen(x)).resolve_neg() for n, x in inputs.items()}
        state = self.start(inputs) if state is None else state
        floats = [part for part in state_tensors(state) if part.is_floating_point()]
        for part in floats:
            require_tensor("The state", part, v.device)
        if any(part.dtype != dtype for part in floats):
            state = map_state(lambda x: widen(x) if x.is_floating_point() else x, state)
        return inputs, state


class MatrixRule(Rule):
    """A rule whose state is one matrix S [B, H, K, V], zero at the start, with blocks along K.

    Locked rows are zero, so an ordinary chunk-parallel form is exact once the written keys are
    masked.
    """

    layouts = LAYOUTS

    def start(self, inputs: dict[str, Tensor]) -> Any:
        batch, _, heads, key_dim = inputs["k"].shape
        return inputs["k"].new_zeros(batch, heads, key_dim, inputs["v"].shape[-1])

    def by_coordinate(self, state: Any) -> Tensor:
        return state.mT

    def by_value(self, state: Any) -> Tensor:
        return self.by_coordinate(state).movedim(-1, 1)


def _unchanged(output: Tensor) -> Tensor:
    return output


def nonzero_coordinates(x: Tensor) -> Tensor:
    """[B, ..., width] -> bool [B, width]."""
    return (x != 0).flatten(1, -2).any(1)
