"""Checking and parsing transformers' arguments to a forward pass."""

from collections.abc import Mapping

from torch import Tensor

from common.base.terminal import quantity
from common.errors import UserError
from proteus.cache import ProteusCache
from proteus.config import ProteusConfig


def require_supported(
    config: ProteusConfig,
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    attention_mask: Tensor | None,
    cache: object,
    others: Mapping[str, object],
) -> None:
    """Refuse arguments that a Llama supports and these models do not. Ignore unknown ones."""
    if input_ids is not None and inputs_embeds is not None:
        raise UserError("Both `input_ids` and `inputs_embeds` are given.", "Give exactly one.")
    inputs = input_ids if inputs_embeds is None else inputs_embeds
    if inputs is None or inputs.shape[1] == 0:
        raise UserError("The input holds no tokens.", "Give at least one.")
    rows, length = inputs.shape[:2]
    if (mask := attention_mask) is not None and (mask.ndim != 2 or mask.shape[1] < length):
        raise UserError(
            f"The attention mask is {list(mask.shape)}, and the input {[rows, length]}.",
            "Give [batch, tokens], zero on padding. Mark packed samples with `position_ids`.",
        )
    if cache is not None and not isinstance(cache, ProteusCache):
        raise UserError(
            f"A {type(cache).__name__} cannot hold these models' state.",
            "Give a `proteus.ProteusCache()`, or no cache.",
        )
    if cache is not None and cache.position is not None and len(cache.position) != rows:
        raise UserError(
            f"The cache has {quantity(len(cache.position), 'row')}, and the input {rows}.",
            "For beams, repeat its rows first with `cache.batch_repeat_interleave(beams)`.",
        )
    attentions = others.get("output_attentions")
    if config.output_attentions if attentions is None else attentions:
        raise UserError("These models do not return attention weights.")
    if others.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise UserError("These models are causal.", "Leave out `is_causal=False`.")


def hidden_state_indices(asked: bool | int | list[int] | None, count: int) -> list[int]:
    """Return which of `count` hidden states `output_hidden_states` asks for: all, or by index."""
    if isinstance(asked, bool) or not asked:
        return list(range(count)) if asked else []
    indices = [asked] if isinstance(asked, int) else asked
    return [index % count for index in indices if -count <= index < count]
