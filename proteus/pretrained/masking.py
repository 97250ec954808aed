"""A schedule's mask, on its way from one of transformers' models to its gated delta rule.

Keyword arguments pass from such a model to its layers, and on to the function of the rule:

    the text model    `add_mask` finds the positions, and adds their mask
    each layer        `begin_layer` wraps it in `OpenBlocks`, and `end_layer` checks its use
    the rule          `_masked_call` applies it to the inputs of transformers' own function

So nothing is kept between calls, and the cache is transformers' own. Locked rows stay zero, which
makes the usual kernels exact.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from common.base.schedule import Schedule
from common.errors import UserError
from proteus.ops.layout import keep_length, open_scale
from proteus.ops.matrix import mask_keys

RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds")
UNIT_EPS = 1e-6  # as in transformers' and flash-linear-attention's kernels

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Masking:
    """The hooks of one attached model.

    Args:
        width: how many coordinates the schedule divides into blocks.
    """

    schedule: Schedule
    width: int

    def add_mask(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        given = dict(zip(POSITIONAL, args, strict=False)) | kwargs
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if self.schedule.blocks == 1 or tokens is None:
            return None
        position = _positions(tokens.shape[1], tokens.device, given).clamp(min=1)
        return args, kwargs | {"proteus_mask": self.schedule.mask(position, self.width)}

    def begin_layer(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        if self.schedule.blocks == 1:
            return None
        if "proteus_mask" not in kwargs:
            raise UserError(
                f"A {type(layer).__name__} was called without the positions of its tokens.",
                "Call the model as `model(...)`, and not its layers or its `forward`.",
            )
        others = {name: value for name, value in kwargs.items() if name != "proteus_mask"}
        return args, others | {"open_blocks": OpenBlocks(self.schedule, kwargs["proteus_mask"])}

    def end_layer(self, layer: nn.Module, _: object, kwargs: dict[str, Any], __: object) -> None:
        blocks = kwargs.get("open_blocks")
        if blocks is not None and blocks.taken != blocks.mask.shape[1]:
            raise UserError(
                f"This {type(layer).__name__} does not call transformers' gated delta rule, so "
                "Proteus cannot mask its memory.",
                "Load the model without use_kernels=True, and call proteus.attach on it.",
            )


@dataclass
class OpenBlocks:
    """The mask of one call of a layer, which may run its rule on a few tokens at a time."""

    schedule: Schedule
    mask: Tensor  # bool [B or 1, T, width]
    taken: int = 0

    def apply(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next tokens' inputs [B, T, H, ...] masked, with q and k normalized first."""
        mask = self.mask[:, self.taken : self.taken + v.shape[1]].to(v.device)
        self.taken += v.shape[1]
        schedule, dtype = self.schedule, q.dtype
        q, k = _unit(q), _unit(k)
        if schedule.axis == "heads":
            v = v * mask[..., None]
        elif schedule.axis == "values":
            v = v * open_scale(mask, schedule.renormalize, v.dtype)[:, :, None]
        elif schedule.renormalize:
            q, k = keep_length(q, mask), keep_length(k, mask)
        else:
            k = mask_keys(k, mask)
        return q.to(dtype), k.to(dtype), v


def wrap_rules(layer: nn.Module) -> None:
    """Let the rules in a layer's modeling file take `open_blocks`. Other calls are unchanged."""
    modeling = sys.modules[type(layer).__module__]
    for name in RULES:
        if hasattr(rule := getattr(modeling, name), "takes_open_blocks"):
            continue
        if isinstance(rule, nn.Module):  # so with `kernels` installed, whose pickles name it
            rule.register_forward_pre_hook(_masked_call, with_kwargs=True)
        else:
            setattr(modeling, name, rule := partial(_call_masked, rule))
        rule.takes_open_blocks = True


def _masked_call(_: object, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> Call:
    if (blocks := options.get("open_blocks")) is None:
        return inputs, options
    others = {name: value for name, value in options.items() if name != "open_blocks"}
    # The kernel's own normalization would come after the mask.
    return blocks.apply(*inputs), others | {"use_qk_l2norm_in_kernel": False}


def _call_masked(rule: Callable[..., Any], *inputs: Tensor, **options: Any) -> Any:
    inputs, options = _masked_call(rule, inputs, options)
    return rule(*inputs, **options)


def _positions(length: int, device: torch.device, given: dict[str, Any]) -> Tensor:
    """Return [B or 1, T]: how many real tokens the memory has seen, with each token."""
    column = torch.arange(length, device=device)
    if (starts := given.get("cu_seq_lens_q")) is not None:  # the kernel resets the memory at these
        starts = starts.to(column)
        return (1 + column - starts[torch.bucketize(column, starts, right=True) - 1])[None]
    cache, real = given.get("cache", given.get("past_key_values")), given.get("attention_mask")
    seen = 0 if cache is None else cache.get_seq_length()
    if real is None:
        return (1 + column + seen)[None]
    if isinstance(real, Tensor) and real.ndim == 2:  # it covers the cached tokens too
        return 1 + column + seen - (real.to(device) == 0).cumsum(1)[:, -length:]
    # With a static cache, `generate` passes ready-made masks, which do not tell the padding.
    ids = given.get("position_ids")
    if ids is None or (ids.ndim == 3 and len(ids) != 4):
        raise UserError(
            "Proteus cannot count the real tokens from this attention mask.",
            "Give a mask of shape [batch, tokens], or position_ids of that shape too.",
        )
    return 1 + (ids[0] if ids.ndim == 3 else ids).to(device)  # an image's three axes come after


def _unit(x: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + UNIT_EPS)
