"""The language model, as a transformers `PreTrainedModel`."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.deprecation import deprecate_kwarg

from common.base.loss import Score, score_targets
from common.base.plugins import trusting_saved_names
from common.base.products import fast_products
from common.config.values import Values
from common.errors import UserError
from common.train.model import Trainable
from proteus.arguments import hidden_state_indices, require_supported
from proteus.cache import ProteusCache
from proteus.config import ProteusConfig
from proteus.hope import chain_groups, open_units
from proteus.layers.block import Block, matched_mlp_width
from proteus.layers.decoding import fused_token
from proteus.layers.mixer import Tokens
from proteus.layers.openings import LearnedOpenings
from proteus.layers.packing import Samples, find_documents, find_samples
from proteus.layers.parts import Projection, RMSNorm, start_std
from proteus.layers.scheduling import build_schedule, build_tables
from proteus.ops.kernels import FUSED
from proteus.remote_code import AUTO_MAP, write_remote_code

MULTIPROCESSORS = 132  # of an H100


class ProteusPreTrainedModel(PreTrainedModel):
    config: ProteusConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _is_stateful = True
    _supports_sdpa = True

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, or transformers would copy this file into every save. See `remote_code`."""

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        with trusting_saved_names(bool(options.get("trust_remote_code"))):
            return super().from_pretrained(*arguments, **options)

    def save_pretrained(
        self,
        save_directory: str | PathLike[str],
        is_main_process: bool = True,
        *arguments: Any,
        **options: Any,
    ) -> None:
        self.config.auto_map = dict(AUTO_MAP)
        if self.should_save_on_this_rank(is_main_process):
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            write_remote_code(Path(save_directory))
        kernel = self.config.kernel
        self.config.kernel = "auto" if kernel in FUSED else kernel  # it may be loaded anywhere
        try:
            super().save_pretrained(save_directory, is_main_process, *arguments, **options)
        finally:
            self.config.kernel = kernel

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=start_std(self.config))
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()

    def _setting(self, name: str, argument: Any) -> Any:
        return getattr(self.config, name) if argument is None else argument

    def _wants_cache(self, use_cache: bool | None, return_dict: bool) -> bool:
        """A tuple is read by position, so it holds a cache only if one was asked for."""
        use_cache = self._setting("use_cache", use_cache)
        if use_cache is None:
            return return_dict and not (self.training and self.is_activation_checkpointing)
        return use_cache


class ProteusModel(ProteusPreTrainedModel):
    """The stack, from tokens to their last hidden states."""

    def __init__(self, config: ProteusConfig) -> None:
        config.check()
        config.intermediate_size = config.intermediate_size or matched_mlp_width(config)
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Block(config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.schedule = build_schedule(config.schedule or {}, config, self.layers)
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: ProteusCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | int | list[int] | None = None,
        position_ids: Tensor | None = None,
        return_dict: bool | None = None,
        samples: Samples | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run the layers.

        Args:
            attention_mask: [B, T], zero on padding. It may also cover what the cache has seen.
            cache: the state to continue from. It is updated in place.
            position_ids: [B or 1, T]. A restart marks the beginning of a packed sample. The
                positions themselves come from the mask and the cache.
            samples: the packed samples, if they have been found already.
        """
        require_supported(self.config, input_ids, inputs_embeds, attention_mask, cache, kwargs)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        real = None
        if attention_mask is not None:
            real = attention_mask[:, -x.shape[1] :].to(x.device) != 0
        samples = samples or find_samples(x.shape[:2], real, position_ids, kwargs)
        if samples and cache:
            raise UserError("Packed samples cannot share a cache.", "Give each a row of its own.")
        return_dict = self._setting("return_dict", return_dict)
        if cache is None and not samples and self._wants_cache(use_cache, return_dict):
            cache = ProteusCache()
        tokens = self._locate(x, real, cache)
        layers = list(self.layers)
        states = list(cache.states) if cache and cache.states else [None] * len(layers)
        fused = fused_token(self.config, x, tokens) if cache and cache.states else None
        if fused is None:
            build_tables(self.schedule, layers, x.device)
        asked = self._setting("output_hidden_states", output_hidden_states)
        kept = hidden_state_indices(asked, len(layers) + 1)
        hidden_states = []
        with fast_products(x.device, x.shape[0] * x.shape[1], x.shape[2]):
            for index, layer in enumerate(layers):
                hidden_states.append(x if index in kept else None)
                if fused:
                    x, state = fused.through(layer, x, states[index])
                else:
                    x, state = layer(x, tokens, states[index], samples)
                states[index] = state if cache else None
        x = self.norm(x)
        hidden_states.append(x if len(layers) in kept else None)
        if cache:
            cache.states = states
            cache.position = tokens.position[:, -1].expand(len(x)).clone()
            cache.columns += x.shape[1]
        output = BaseModelOutputWithPast(
            last_hidden_state=x,
            cache=cache,  # type: ignore[arg-type]
            hidden_states=tuple(hidden_states) if kept else None,  # type: ignore[arg-type]
        )
        return output if return_dict else output.to_tuple()

    def _locate(self, x: Tensor, real: Tensor | None, cache: ProteusCache | None) -> Tokens:
        if real is None or real.all():
            real, position = None, torch.arange(1, x.shape[1] + 1, device=x.device)[None]
        else:
            position = real.cumsum(1)
        if cache and cache.position is not None:
            position = position + cache.position[:, None]
        return Tokens(position, real, self.schedule)


class ProteusForCausalLM(ProteusPreTrainedModel, GenerationMixin, Trainable):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: ProteusConfig) -> None:
        super().__init__(config)
        self.model = ProteusModel(config)
        self.lm_head = Projection(config, config.hidden_size, config.vocab_size)
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: ProteusCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | int | list[int] | None = None,
        logits_to_keep: int | Tensor = 0,
        position_ids: Tensor | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """`labels` [B, T] are shifted here, as everywhere in transformers; -100 is ignored.

        The loss takes `kwargs` too, such as the `num_items_in_batch` of a whole optimizer step.
        """
        return_dict = self._setting("return_dict", return_dict)
        body = self.model(
            input_ids,
            attention_mask,
            cache,
            inputs_embeds,
            self._wants_cache(use_cache, return_dict),
            output_hidden_states,
            position_ids,
            return_dict=True,
            output_attentions=output_attentions,
            **kwargs,
        )
        logits = self.lm_head(slice_logits_to_keep(body.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=logits.shape[-1], **kwargs)
        output = CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=body.cache, hidden_states=body.hidden_states
        )
        return output if return_dict else output.to_tuple()

    def prepare_inputs_for_generation(
        self, input_ids: Any, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Drop the mask for generated tokens, which are never padding. Checking it would sync."""
        inputs = super().prepare_inputs_for_generation(
            input_ids, inputs_embeds=inputs_embeds, **kwargs
        )
        # `generate` gives `is_first_iteration` with the prompt, and with no token of its own.
        if kwargs.get("next_sequence_length") == 1 and "is_first_iteration" not in kwargs:
            inputs.pop("attention_mask", None)
        return inputs

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """Chunked prefill needs a cache before the first forward pass."""
        # No model has every member of the protocol that transformers declares for `self`.
        super()._prepare_cache_for_generation(  # type: ignore[misc]
            generation_config, model_kwargs, *arguments, **options
        )
        if generation_config.use_cache and model_kwargs.get("cache") is None:
            model_kwargs["cache"] = ProteusCache()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def stretch_horizon(self, horizon: int) -> None:
        """Spread the openings of a trained model's blocks over `horizon` positions."""
        if all(layer.mixer.memory_width is None for layer in self.model.layers):
            raise UserError(
                "This model opens no blocks by position, so it has no horizon to stretch.",
                "Leave out schedule.horizon.",
            )
        settings = (self.config.schedule or {}) | {"horizon": horizon}
        self.model.schedule = build_schedule(settings, self.config, self.model.layers)
        self.config.schedule = settings

    # The methods of `Trainable`.

    def host_arguments(self, input_ids: Tensor, targets: Tensor, *_: Tensor) -> Values:
        if not self.config.reset_documents:
            return {}
        assert self.config.eos_token_id is not None
        return {"documents": find_documents(input_ids, targets, self.config.eos_token_id)}

    def score(self, input_ids: Tensor, targets: Tensor, documents: Samples | None = None) -> Score:
        documents = documents or self.host_arguments(input_ids, targets).get("documents")
        body = self.model(input_ids, use_cache=False, return_dict=True, samples=documents)
        return score_targets(body.last_hidden_state, self.lm_head, targets)

    def begin_step(self, step: int) -> None:
        if self.config.periods and self.config.mask_forward:
            open_units(self.model.layers, self.model.schedule, step)

    def parameter_groups(self) -> list[Values]:
        """Decay only projections and embeddings, not norms, biases or a memory's initial state."""
        groups = chain_groups(self.model.layers, self.model.schedule, self.config)
        if gaps := [m.gaps for m in self.modules() if isinstance(m, LearnedOpenings)]:
            share = self.model.schedule.options["lr_share"]
            groups.append({"params": gaps, "weight_decay": 0.0, "lr_share": share})
        taken = {id(parameter) for group in groups for parameter in group["params"]}
        decayed = {id(m.weight) for m in self.modules() if isinstance(m, nn.Linear | nn.Embedding)}
        rest = [parameter for parameter in self.parameters() if id(parameter) not in taken]
        return [
            {"params": [p for p in rest if id(p) in decayed]},
            {"params": [p for p in rest if id(p) not in decayed], "weight_decay": 0.0},
            *groups,
        ]

    def flops_per_token(self, context: int) -> float:
        """Return the FLOPs of training on one token, with backward as twice the forward."""
        linear = sum(m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))
        mixing = sum(layer.mixer.mixing_flops(context) for layer in self.model.layers)
        return 3 * (2 * linear + mixing)

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.model.layers)

    def filling_batch(self) -> int:
        """Titans' serial kernel has one program for each head of each sequence."""
        is_serial = any(name in ("titans", "titans_mag") for name in self.config.mixers)
        return max(1, MULTIPROCESSORS // self.config.num_heads) if is_serial else 1

    def autocast_weights(self) -> list[Tensor]:
        return [m.weight for m in self.model.layers.modules() if isinstance(m, Projection)]


AutoConfig.register(ProteusConfig.model_type, ProteusConfig)
AutoModel.register(ProteusConfig, ProteusModel)
AutoModelForCausalLM.register(ProteusConfig, ProteusForCausalLM)
# `register` leaves this out. Under label smoothing, `Trainer` shifts the labels only for its names.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[ProteusConfig.model_type] = ProteusForCausalLM.__name__
