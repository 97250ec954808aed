"""MoNe as the common training loop sees it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from common.base.loss import IGNORED, Score, score_targets
from common.base.measure import peak_bytes
from common.data.batches import NO_TOKEN
from common.data.source import Source
from common.errors import UserError
from mone.model.loading import describe_parts, save_parts
from mone.model.network import MoNe, Segments
from mone.training.addressing import addressing_loss
from mone.training.answers import AnswerFinder
from mone.training.coordinates import fold_coordinates, plain_weights
from mone.training.distillation import Distillation
from mone.training.questions import ask_apart
from mone.training.swapped import Swapped, idle_memory_warning


class TrainableMoNe(nn.Module):
    """MoNe as a `Trainable`.

    Args:
        description: what `save_parts` stores beside the weights.
        steps: the run's length, for `memory.sparsity_after`.
        adapter_lr_share: the adapters' learning rate, as a multiple of the optimizer's.
        finder: locates the answers, for `memory.addressing`.
        same_final_lr: end the adapters' rate where the other weights' ends.
    """

    def __init__(
        self,
        model: MoNe,
        description: dict[str, Any],
        steps: int,
        adapter_lr_share: float,
        finder: AnswerFinder | None = None,
        distillation: Distillation | None = None,
        separate_questions: bool = False,
        same_final_lr: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.description, self.finder = model, description, finder
        self.distillation, self.separate_questions = distillation, separate_questions
        self.steps, self.adapter_lr_share, self.sparsity = steps, adapter_lr_share, 0.0
        self.same_final_lr = same_final_lr

    def train(self, mode: bool = True) -> "TrainableMoNe":
        """The frozen backbone never drops out."""
        super().train(mode)
        self.model.backbone.eval()
        return self

    def host_arguments(self, input_ids: Tensor, targets: Tensor, *_: Tensor) -> dict[str, Tensor]:
        return {"scored": (targets.flatten() != IGNORED).nonzero()[:, 0]}

    @parametrize.cached()
    def score(
        self,
        input_ids: Tensor,
        targets: Tensor,
        context: Tensor | None = None,
        scored: Tensor | None = None,
    ) -> Score:
        """Validation runs every layer, also with `memory.early_exit`.

        Args:
            scored: the flat indices of the targets that count, since only those need logits.
        """
        scored = self.host_arguments(input_ids, targets)["scored"] if scored is None else scored
        model, settings, asked = self.model, self.model.settings, targets != IGNORED
        positions = torch.arange(targets.shape[1], device=targets.device)[None]
        if context is None:
            return self._score(model.ask(input_ids, positions, None)[0], targets, scored)
        seen: list[Segments] | None = [] if settings.addressing and self.training else None
        state, log_rates = model.write(model.unwritten(len(context)), context, seen=seen)
        first = (context != NO_TOKEN).sum(1, keepdim=True) * (not settings.local_positions)
        exits_early = settings.early_exit and self.training
        if self.separate_questions:
            hidden, inputs, positions = ask_apart(
                model, input_ids, asked, first, state, exits_early
            )
        else:
            positions = positions if settings.local_positions else positions + first
            hidden, inputs = model.ask(input_ids, positions, state, exits_early)
        # Summed over targets, as the loss is, so that micro-batches add up.
        penalty = self.sparsity * (log_rates * asked.sum(1)).sum()
        if seen:
            assert self.finder is not None, "The addressing loss needs an `AnswerFinder`."
            places, positions = self.finder(context, targets), positions.expand_as(targets)
            missed = addressing_loss(model, seen, inputs, positions, context, places)
            penalty = penalty + settings.addressing * missed
        if self.distillation and self.training:
            penalty = penalty + self.distillation(model, hidden[asked], input_ids, asked, context)
        return self._score(hidden, targets, scored)._replace(penalty=penalty)

    def _score(self, hidden: Tensor, targets: Tensor, scored: Tensor) -> Score:
        hidden, targets = hidden.flatten(0, 1)[scored], targets.flatten()[scored]
        return score_targets(hidden[None], self.model.backbone.lm_head, targets[None])

    def begin_step(self, step: int) -> None:
        settings = self.model.settings
        self.sparsity = settings.sparsity * (step > settings.sparsity_after * self.steps)

    def controls(self) -> dict[str, Callable[[Source], Source]]:
        return {"swapped": Swapped} if self.model.memories else {}

    def validation_warning(self, metrics: dict[str, float], step: int, steps: int) -> str | None:
        return idle_memory_warning(metrics, step, steps) if self.model.memories else None

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The initial fast weights get no weight decay, as they set the norm of each row."""
        trained = [(n, p) for n, p in self.model.named_parameters() if p.requires_grad]
        adapters = [p for name, p in trained if ".down." in name or ".up." in name]
        own = [p for name, p in trained if ".down." not in name and ".up." not in name]
        groups: list[dict[str, Any]] = [
            {
                "params": adapters,
                "lr_share": self.adapter_lr_share,
                "same_final_lr": self.same_final_lr,
            },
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

    def checkpoint_extras(self) -> dict[str, Any]:
        extras = {"description": describe_parts(self.model, self.description)}
        if plain := plain_weights(self.model):
            others = self.model.trained_tensors().items()
            extras["plain_weights"] = plain | {
                k: x for k, x in others if "parametrizations" not in k
            }
        return extras

    def require_resumable(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("description", self.description)
        if saved["backbone_fingerprint"] != self.description["backbone_fingerprint"]:
            raise UserError(
                f"The weights of {saved['backbone']} have changed since the checkpoint.",
                "Restore them, or train from the start in a new out=.",
            )

    @torch.no_grad()
    def save_pretrained(self, save_directory: Path) -> None:
        fold_coordinates(self.model)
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
