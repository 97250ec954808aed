"""Argument checks for the rules. A fused kernel reads raw memory and checks nothing itself."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
ANY_ARGUMENTS = "kernel=reference has no such condition, and is much slower."


def require_tensor(name: str, x: object, device: torch.device | None = None) -> None:
    """Refuse anything but a dense tensor of real numbers on `device`."""
    if not isinstance(x, Tensor):
        raise UserError(f"{name} is a {type(x).__name__}.", "Give a tensor.")
    if x.layout != torch.strided or x.is_nested or x.is_quantized or x.is_complex():
        raise UserError(f"{name} is {x.dtype}, {x.layout}.", "Give a dense tensor of real numbers.")
    if device is not None and x.device != device:
        raise UserError(f"{name} is on {x.device}, and v is on {device}.", "Use one device.")


def require_inputs(inputs: dict[str, Tensor], gates: Collection[str]) -> None:
    """Check the per-token inputs, of which `gates` have one number for each head."""
    require_tensor("v", v := inputs.get("v"))
    assert v is not None
    device, tokens = v.device, v.shape[:3]
    for name, x in inputs.items():
        require_tensor(name, x, device)
    if v.dtype not in FLOATS:
        raise UserError(f"v is {v.dtype}.", "Give float64, float32, bfloat16 or float16.")
    keys = {inputs[name].shape for name in ("q", "k", "p") if name in inputs}
    if (
        v.ndim != 4
        or any(x.shape[:3] != tokens for x in inputs.values())
        or any(inputs[name].ndim != 3 for name in gates if name in inputs)
        or len(keys) > 1
        or any(len(shape) != 4 for shape in keys)
    ):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
        raise UserError(
            f"The shapes disagree: {shapes}.",
            "q, k and p are [B, T, H, K], v is [B, T, H, V], and a gate is [B, T, H].",
        )


def require_mask(mask: Tensor, batch: int, length: int, width: int) -> None:
    require_tensor("mask", mask)
    shape = (length, width)
    if mask.dtype != torch.bool or mask.shape not in (shape, (1, *shape), (batch, *shape)):
        raise UserError(
            f"The mask is {mask.dtype} {list(mask.shape)}.",
            f"Give torch.bool {list(shape)}, with or without a leading batch axis.",
        )


def require_state(state: Any, shapes: Mapping[str, tuple[int, ...]], kind: type) -> None:
    """Check a state that should be a `kind`: a tensor, or a named tuple with these fields."""
    if not isinstance(state, kind):
        raise UserError(f"The state is a {type(state).__name__}.", f"Give a {kind.__name__}.")
    parts: Any = [state] if kind is Tensor else state
    for (name, shape), part in zip(shapes.items(), parts, strict=True):
        require_tensor(f"The state's {name}", part)
        if part.shape != shape:
            raise UserError(
                f"The state is of another shape: its {name} is {list(part.shape)}.",
                f"These inputs need {list(shape)}.",
            )


def require_only_opens(
    mask: Tensor, written: Tensor | None, otherwise: str = ANY_ARGUMENTS
) -> None:
    """Refuse a mask that locks an open or written coordinate, as the chunked forms assume none.

    Args:
        mask: [B or 1, T, width].
        written: bool [B, width], true where the state differs from its initial value.
    """
    if (mask[:, :-1] > mask[:, 1:]).any():
        raise UserError(
            "The mask locks a coordinate that was open.", f"It may only open them; {otherwise}"
        )
    if written is not None and (written > mask[:, 0]).any():
        raise UserError(
            "The mask locks a coordinate in which the state is not as the rule starts it.",
            f"Pass the part of the mask that follows the state's tokens; {otherwise}",
        )
