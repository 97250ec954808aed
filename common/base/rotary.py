"""Rotary positions whose frequencies depend on the input's length: dynamic NTK and LongRoPE."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig


def depends_on_length(config: PreTrainedConfig) -> bool:
    """Whether the longest row of a batch sets the frequencies of all rows."""
    rope = str(getattr(config.get_text_config(), "rope_parameters", None))
    return "dynamic" in rope or "longrope" in rope


def forget_earlier_lengths(model: nn.Module) -> None:
    """Make each forward pass use the frequencies of its own length.

    transformers keeps those of the longest input so far, until one fits the original window.
    """
    for module in model.modules():
        if "dynamic" in str(getattr(module, "rope_type", None)):
            module.register_forward_pre_hook(_reset, with_kwargs=True)


def _reset(rotary: nn.Module, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
    """Run the module on position 0, which fits that window."""

    def at_the_start(value: object) -> object:
        if isinstance(value, Tensor) and not value.is_floating_point():  # the positions
            return torch.zeros_like(value[..., :1])
        return value

    keywords = {key: at_the_start(value) for key, value in keywords.items()}
    rotary.forward(*map(at_the_start, arguments), **keywords)
