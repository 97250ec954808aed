"""MoNe as the common training loop sees it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.data.batches import NO_TOKEN
from common.loss import IGNORED, Score, score_targets
from common.measure import peak_bytes
from mone.model.loading import save_parts
from mone.model.network import MoNe


class TrainableMoNe(nn.Module):
    """Args:
    description: what `save_parts` stores beside the weights.
    steps: the run's length, for `memory.sparsity_after`.
    adapter_lr_share: the adapters' learning rate, as a share of the optimizer's.
    """

    def __init__(
        self, model: MoNe, description: dict[str, Any], steps: int, adapter_lr_share: float
    ) -> None:
        super().__init__()
        self.model, self.description = model, description
        self.steps, self.adapter_lr_share, self.sparsity = steps, adapter_lr_share, 0.0

    def train(self, mode: bool = True) -> "TrainableMoNe":
        """The frozen backbone never drops out."""
        super().train(mode)
        self.model.backbone.eval()
        return self

    def score(self, input_ids: Tensor, targets: Tensor, context: Tensor | None = None) -> Score:
        model, state, penalty = self.model, None, None
        first: Tensor | int = 0
        asked = targets != IGNORED
        if context is not None:
            state, log_rates = model.write(model.unwritten(len(context)), context)
            # Weighed by targets, as the loss is, so that micro-batches add up.
            penalty = self.sparsity * (log_rates * asked.sum(1)).sum()
            if not model.settings.local_positions:
                first = (context != NO_TOKEN).sum(1, keepdim=True)
        hidden = model.hidden_states(input_ids, state, first)[asked]
        score = score_targets(hidden[None], model.backbone.lm_head, targets[asked][None])
        return score._replace(penalty=penalty)

    def begin_step(self, step: int) -> None:
        settings = self.model.settings
        self.sparsity = settings.sparsity * (step > settings.sparsity_after * self.steps)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Start weights are not decayed: they set the norm of the fast weights' rows."""
        own = list(self.model.memories.parameters())
        groups: list[dict[str, Any]] = [
            {"params": list(self.model.adapters.parameters()), "lr_share": self.adapter_lr_share},
            {"params": [p for p in own if p.ndim == 2]},
            {"params": [p for p in own if p.ndim != 2], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def flops_per_token(self, context: int) -> None:
        """Unknown, since contexts differ in length and much of the backbone has no gradient."""

    def activation_checkpointing_enable(self) -> None:
        self.model.checkpointing = True

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.model.backbone.model.layers)

    @torch.no_grad()
    def save_pretrained(self, save_directory: Path) -> None:
        save_parts(self.model, self.description, save_directory)


def activation_bytes(trainable: TrainableMoNe, batch: int, context: int, mixed: bool) -> int:
    """Run the longest example on the meta device: in float32, and with unfused attention."""
    model = trainable.model
    tokens = torch.zeros(batch, context, dtype=torch.long, device="meta")

    def step() -> None:
        state = model.write(model.unwritten(batch), tokens)[0] if model.memories else None
        model.hidden_states(tokens[:, :64] if state else tokens, state).sum().backward()

    gradients = sum(tensor.nbytes for tensor in model.trained_tensors().values())
    return max(0, peak_bytes(step, tokens.device) - gradients)
