"""The backbone with its adapters and a memory, as one model of transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from common.base.products import fast_products
from common.errors import UserError
from mone.model.answering import answer_tokens, with_answers
from mone.model.network import MoNe, State


class NarrowCache(DynamicCache):
    """Under autocast the rotary positions make the keys float32, and with them the whole cache."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(key_states.to(value_states.dtype), value_states, *args, **kwargs)


class Attached(PreTrainedModel, GenerationMixin):
    """It shares the backbone's weights, but not its generation defaults.

    Args:
        state: the memory that every forward pass reads, with one row or with one for each text.
        adapted: False gives the plain backbone.
        first: the position at which a text begins, also by row as [B, 1].
    """

    _supports_sdpa = True

    def __init__(
        self, model: MoNe, state: State | None = None, adapted: bool = True, first: Tensor | int = 0
    ) -> None:
        super().__init__(model.backbone.config)
        self.backbone = model.backbone
        self.attachments = model.attachments(state) if adapted else {}
        self.words = model.embeddings.words
        self.answers = partial(answer_tokens, model, state, {}) if state and model.slots else None
        self.first = first
        self.training = False
        self.generation_config = GenerationConfig()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int = 0,
        text: Tensor | None = None,
        text_mask: Tensor | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """`text` [B, N] is all tokens so far, where `cache` holds some, for what looks back.

        `text_mask` is its padding mask, which a static cache's `attention_mask` is not.
        """
        real = attention_mask if text_mask is None else text_mask
        if cache is None and options.get("use_cache"):
            cache = NarrowCache(config=self.config)
        if position_ids is None:
            cached = 0 if cache is None else cache.get_seq_length()
            position_ids = cached + torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        if self.attachments:
            words = self.words(input_ids if text is None else text, real)
            options |= {"attachments": self.attachments, "words": words}
        if self.answers and text is None and cache is not None and cache.get_seq_length():
            raise UserError("Slots read the whole question.", "With a cache, pass it as `text`.")
        kept: Tensor | int = logits_to_keep
        if 0 < logits_to_keep < (length := input_ids.shape[1]):
            # A slice is not contiguous, and the head would be read or copied once for each row.
            kept = torch.arange(length - logits_to_keep, length, device=input_ids.device)
        with fast_products(input_ids.device, input_ids.numel(), self.config.hidden_size):
            output = self.backbone(
                input_ids,
                attention_mask,
                position_ids=position_ids + self.first,
                cache=cache,
                logits_to_keep=kept,
                **options,
            )
        if self.answers:
            text = input_ids if text is None else text
            real = torch.ones_like(text) if real is None else real
            answers = self.answers(text, real.bool(), output.logits.shape[1])
            output.logits = with_answers(output.logits, answers)
        return output.to_tuple() if return_dict is False else output

    def generate(self, *args: Any, **options: Any) -> Any:
        has_cache = options.keys() & {"cache", "past_key_values", "cache_implementation"}
        if options.get("use_cache") and not has_cache and "generation_config" not in options:
            options["cache"] = NarrowCache(config=self.config)
        return GenerationMixin.generate(self, *args, **options)

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        inputs = GenerationMixin.prepare_inputs_for_generation(self, input_ids, *args, **kwargs)
        mask = kwargs.get("attention_mask")
        mask = torch.ones_like(input_ids) if mask is None else mask
        return inputs | {"text": input_ids, "text_mask": mask}

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.backbone.get_output_embeddings()

    def tie_weights(self, *args: object, **kwargs: object) -> None:
        """The backbone's are tied already."""
