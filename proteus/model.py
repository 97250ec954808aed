"""The language model, as a transformers `PreTrainedModel`."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils.generic import can_return_tuple

from common.errors import UserError
from common.loss import IGNORED, Score, score_targets
from common.schedule import Schedule
from proteus.cache import ProteusCache
from proteus.config import ProteusConfig
from proteus.hope import chain_groups, open_units
from proteus.layers import Tokens
from proteus.layers.block import Block, matched_mlp_width
from proteus.layers.openings import LearnedOpenings
from proteus.layers.parts import Projection, RMSNorm, start_std
from proteus.ops.kernels import FUSED
from proteus.remote_code import AUTO_MAP, write_remote_code


class ProteusPreTrainedModel(PreTrainedModel):
    config: ProteusConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _is_stateful = True
    _supports_sdpa = True

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Else transformers would copy this file into every save; see `proteus.remote_code`."""

    def save_pretrained(self, save_directory: Any, *arguments: Any, **options: Any) -> None:
        self.config.auto_map = dict(AUTO_MAP)
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        write_remote_code(Path(save_directory))
        kernel = self.config.kernel
        self.config.kernel = "auto" if kernel in FUSED else kernel  # it may be loaded anywhere
        try:
            super().save_pretrained(save_directory, *arguments, **options)
        finally:
            self.config.kernel = kernel

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=start_std(self.config))
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()


class ProteusModel(ProteusPreTrainedModel):
    """The stack, from tokens to their last hidden states."""

    def __init__(self, config: ProteusConfig) -> None:
        config.check()
        config.intermediate_size = config.intermediate_size or matched_mlp_width(config)
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.schedule = self.build_schedule(config.schedule or {})
        self.post_init()

    def build_schedule(self, settings: dict[str, Any]) -> Schedule:
        """Return the schedule of `settings`, unless it does not fit this model."""
        schedule, block = Schedule(**settings), self.layers[0]
        width = block.mlps[0].width if self.config.periods else block.mixer.memory_width
        if self.config.periods and block.mixer.memory_width is not None:
            raise UserError("model.periods needs softmax attention.", "Use model=hope.")
        if width is not None:
            schedule.openings(width)
        elif schedule.blocks > 1 or schedule.name != "uniform" or settings.get("start"):
            raise UserError(
                "A transformer has no memory for a schedule to open.",
                "Leave out the schedule, or choose another model.",
            )
        return schedule

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: ProteusCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> BaseModelOutputWithPast:
        """Args:
        attention_mask: [B, T], zero on padding. It may also cover what the cache has seen.
        cache: continued from and updated. `use_cache=True` starts one.
        """
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.shape[1] == 0:
            raise UserError("The input holds no tokens.", "Give at least one.")
        cache = ProteusCache() if cache is None and use_cache else cache
        if cache and cache.position is not None and len(cache.position) != len(x):
            raise UserError(
                f"The cache has {len(cache.position)} rows, and the input {len(x)}.",
                "For beams, repeat its rows first with `cache.reorder_cache(rows)`.",
            )
        tokens = self._locate(x, attention_mask, cache)
        states = list(cache.states) if cache and cache.states else [None] * len(self.layers)
        hidden_states = []
        for index, layer in enumerate(self.layers):
            hidden_states += [x] if output_hidden_states else []
            x, state = layer(x, tokens, states[index])
            states[index] = state if cache else None
        x = self.norm(x)
        if cache:
            cache.states, cache.position = states, tokens.position[:, -1].expand(len(x)).clone()
            cache.columns += x.shape[1]
        return BaseModelOutputWithPast(
            last_hidden_state=x,
            cache=cache,  # type: ignore[arg-type]
            hidden_states=(*hidden_states, x) if output_hidden_states else None,
        )

    def _locate(
        self, x: Tensor, attention_mask: Tensor | None, cache: ProteusCache | None
    ) -> Tokens:
        length = x.shape[1]
        real = None if attention_mask is None else attention_mask[:, -length:].bool()
        if real is None or real.all():
            real, position = None, torch.arange(1, length + 1, device=x.device)[None]
        else:
            position = real.cumsum(1)
        if cache and cache.position is not None:
            position = position + cache.position[:, None]
        return Tokens(position, real, self.schedule)


class ProteusForCausalLM(ProteusPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: ProteusConfig) -> None:
        super().__init__(config)
        self.model = ProteusModel(config)
        self.lm_head = Projection(config, config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: ProteusCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        position_ids: Tensor | None = None,
        output_attentions: bool | None = None,
    ) -> CausalLMOutputWithPast:
        """`labels` [B, T] are shifted here, as everywhere in transformers; -100 is ignored.

        `position_ids` are accepted but not used: positions follow from the mask and the cache.
        """
        if output_attentions:
            raise UserError("These models do not return attention weights.")
        output = self.model(
            input_ids,
            attention_mask,
            cache,
            inputs_embeds,
            use_cache,
            output_hidden_states,
            return_dict=True,
        )
        logits, loss = self.lm_head(output.last_hidden_state[:, -logits_to_keep:]), None
        if labels is not None:
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=output.cache, hidden_states=output.hidden_states
        )

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def stretch_horizon(self, horizon: int) -> None:
        """Spread the openings of a trained model's blocks over `horizon` positions."""
        if self.model.layers[0].mixer.memory_width is None:
            raise UserError(
                "This model opens no blocks by position, so it has no horizon to stretch.",
                "Leave out schedule.horizon.",
            )
        settings = (self.config.schedule or {}) | {"horizon": horizon}
        self.model.schedule = self.model.build_schedule(settings)
        self.config.schedule = settings

    # What common.train asks of a model.

    def score(self, input_ids: Tensor, targets: Tensor) -> Score:
        return score_targets(self.model(input_ids).last_hidden_state, self.lm_head, targets)

    def begin_step(self, step: int) -> None:
        if self.config.periods and self.config.mask_forward:
            open_units(self.model.layers, self.model.schedule, step)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Decay only projections and embeddings: no norms, biases or start weights of a memory."""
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


AutoConfig.register(ProteusConfig.model_type, ProteusConfig)
AutoModel.register(ProteusConfig, ProteusModel)
AutoModelForCausalLM.register(ProteusConfig, ProteusForCausalLM)
