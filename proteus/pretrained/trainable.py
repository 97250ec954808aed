"""One of transformers' models with Proteus attached, as the training loop takes it."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common.base.loss import IGNORED, Score, score_targets
from common.config.values import Values
from common.train.model import Trainable
from proteus.layers.packing import Samples, find_documents
from proteus.pretrained.attaching import attach
from proteus.pretrained.saving import record
from proteus.schema.training import TrainConfig


class Continued(Trainable):
    """A causal language model, with the schedule of `config` in place of any that it had.

    Args:
        end_id: the token that ends a document.
    """

    def __init__(self, model: PreTrainedModel, config: TrainConfig, end_id: int) -> None:
        super().__init__()
        model.config.proteus = None
        model.config.reset_documents = config.data.resets_documents  # perplexity follows it too
        self.model: Any = attach(model, **config.schedule.to_dict())
        record(model.config, context=config.data.context)
        self.end_id = end_id
        self.train()

    def host_arguments(self, input_ids: Tensor, targets: Tensor, *_: Tensor) -> Values:
        if not self.model.config.reset_documents:
            return {}
        return {"documents": find_documents(input_ids, targets, self.end_id)}

    def score(self, input_ids: Tensor, targets: Tensor, documents: Samples | None = None) -> Score:
        documents = documents or self.host_arguments(input_ids, targets).get("documents")
        hidden, *routes = self._apart(input_ids, documents) if documents else self._run(input_ids)
        score = score_targets(hidden.unflatten(0, targets.shape), self.model.lm_head, targets)
        if not routes:
            return score
        # A score is a sum over the targets, and this loss is a mean.
        weight = self.model.config.router_aux_loss_coef * (targets != IGNORED).sum()
        return score._replace(penalty=weight * self._imbalance(tuple(routes)))

    def _run(self, input_ids: Tensor) -> list[Tensor]:
        """Return the last hidden states, and in training each router's logits: all [B * T, ...]."""
        is_balanced = self.training and hasattr(self.model.config, "router_aux_loss_coef")
        routing = {"output_router_logits": True} if is_balanced else {}
        body = self.model.model(input_ids, use_cache=False, return_dict=True, **routing)
        routes = (body.router_logits or ()) if is_balanced else ()
        return [body.last_hidden_state.flatten(0, 1), *routes]

    def _apart(self, input_ids: Tensor, documents: Samples) -> list[Tensor]:
        """`_run` on each document alone, in batches that are padded on the right."""
        tokens = input_ids.flatten()[documents.sources]
        batches = tokens.split([rows * length for rows, length in documents.shapes])
        outputs = [
            self._run(x.view(shape)) for x, shape in zip(batches, documents.shapes, strict=True)
        ]
        return [torch.cat(parts)[documents.places] for parts in zip(*outputs, strict=True)]

    def _imbalance(self, router_logits: tuple[Tensor, ...]) -> Tensor:
        """Return the load-balancing loss of a mixture of experts, as the model defines it."""
        modeling, config = sys.modules[type(self.model).__module__], self.model.config
        return modeling.load_balancing_loss_func(
            router_logits, config.num_experts, config.num_experts_per_tok
        )

    def save_pretrained(self, save_directory: Path) -> None:
        self.model.save_pretrained(save_directory)

    def num_parameters(self) -> int:
        return self.model.num_parameters()

    def parameter_groups(self) -> list[Values]:
        """Decay only matrices, and not norms, gates' constants or convolutions."""
        taps = {id(m.weight) for m in self.modules() if isinstance(m, nn.Conv1d)}
        decayed = {id(p) for p in self.parameters() if p.ndim > 1} - taps
        return [
            {"params": [p for p in self.parameters() if id(p) in decayed]},
            {"params": [p for p in self.parameters() if id(p) not in decayed], "weight_decay": 0.0},
        ]

    def flops_per_token(self, context: int) -> float:
        """Count as `ProteusForCausalLM` does. A token uses only its own experts."""
        config = self.model.config
        used = sum(m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))
        if experts := sum(p.numel() for name, p in self.named_parameters() if ".experts." in name):
            used += experts * config.num_experts_per_tok / config.num_experts
        memories = config.layer_types.count("linear_attention")
        state = config.linear_key_head_dim * config.linear_value_head_dim
        head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        attention = 2 * context * config.num_attention_heads * head_dim
        mixing = memories * 6 * state * config.linear_num_value_heads
        mixing += (len(config.layer_types) - memories) * attention
        return 3 * (2 * used + mixing)

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.model.model.layers)

    def activation_checkpointing_enable(self) -> None:
        self.model.activation_checkpointing_enable()
