"""MoNe as the common training loop sees it."""

import math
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
from common.tasks.prompts import Prompts
from common.train.model import Trainable
from mone.model.fast import FastMoNe, Trace
from mone.model.loading import Description, describe_parts, save_parts
from mone.schema.training import TrainConfig
from mone.training.answers import AnswerFinder
from mone.training.coordinates import fold_coordinates, plain_weights
from mone.training.losses.addressing import addressing_loss
from mone.training.losses.distillation import distillation_loss
from mone.training.losses.forward import ForwardPass
from mone.training.losses.sparsity import sparsity_loss
from mone.training.questions import ask, ask_apart
from mone.training.swapped import Swapped, idle_memory_warning


class TrainableMoNe(Trainable):
    """A benchmark on random tokens needs only the first two arguments.

    Args:
        description: what `save_parts` stores beside the weights.
        finder: locates the answers, for `loss.addressing`.
        prompts: of the training examples, for `loss.distillation`.
    """

    def __init__(
        self,
        model: FastMoNe,
        config: TrainConfig,
        description: Description | None = None,
        finder: AnswerFinder | None = None,
        prompts: Prompts | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.description = description or {}
        self.finder = finder
        self.prompts = prompts
        self.sparsity = 0.0  # the weight of that loss in the current step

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
        """`scored` has the flat indices of the targets that count, since only those need logits."""
        if scored is None:
            scored = self.host_arguments(input_ids, targets)["scored"]
        if context is None:
            return self._score(self.model.hidden_states(input_ids, None), targets, scored)
        batch = self._forward_pass(context, input_ids, targets)
        penalty = self._extra_losses(batch) if self.training else None
        return self._score(batch.asked.hidden, targets, scored)._replace(penalty=penalty)

    def _forward_pass(self, context: Tensor, tokens: Tensor, targets: Tensor) -> ForwardPass:
        model, config = self.model, self.config
        traces: list[Trace] = []
        is_traced = self.training and (self.sparsity or config.loss.addressing)
        unwritten = model.unwritten(len(context))
        state = model.write(unwritten, context, traces=traces if is_traced else None)
        first = 0 if model.settings.local_positions else (context != NO_TOKEN).sum(1, keepdim=True)
        early_exit = config.calibration.early_exit and self.training
        if config.separate_questions:
            asked = ask_apart(model, tokens, targets != IGNORED, state, first, early_exit)
        else:
            asked = ask(model, tokens, state, first, early_exit)
        return ForwardPass(context, tokens, targets, traces, asked)

    def _extra_losses(self, batch: ForwardPass) -> Tensor | None:
        model, weights = self.model, self.config.loss
        terms = []
        if self.sparsity:
            terms.append(self.sparsity * sparsity_loss(model, batch))
        if weights.addressing and self.finder:
            silent = self.config.calibration.silence_filler
            terms.append(weights.addressing * addressing_loss(model, batch, self.finder, silent))
        if weights.distillation and self.prompts:
            terms.append(weights.distillation * distillation_loss(model, batch, self.prompts))
        return torch.stack(terms).sum() if terms else None

    def _score(self, hidden: Tensor, targets: Tensor, scored: Tensor) -> Score:
        hidden, targets = hidden.flatten(0, 1)[scored], targets.flatten()[scored]
        return score_targets(hidden[None], self.model.backbone.lm_head, targets[None])

    def begin_step(self, step: int) -> None:
        loss = self.config.loss
        has_begun = step > loss.sparsity_after * self.config.trainer.max_steps
        self.sparsity = loss.sparsity if has_begun else 0.0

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
                "lr_share": self.config.adapter_lr_share,
                "same_final_lr": self.config.same_final_lr,
            },
            {"params": [p for p in own if p.ndim == 2]},
            {"params": [p for p in own if p.ndim != 2], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]

    def activation_checkpointing_enable(self) -> None:
        self.model.checkpointing = True

    def repeated_blocks(self) -> list[nn.Module]:
        return list(self.model.backbone.model.layers)

    def checkpoint_extras(self) -> dict[str, Description]:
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
    segment = model.settings.segment

    def step(tokens: Tensor) -> None:
        state = model.write(model.unwritten(batch), tokens) if model.memories else None
        model.hidden_states(tokens[:, :64] if state else tokens, state).sum().backward()

    def peak(length: int) -> int:
        model.zero_grad()
        tokens = torch.zeros(batch, length, dtype=torch.long, device="meta")
        return peak_bytes(lambda: step(tokens), tokens.device)

    if model.memories and model.settings.read_while_writing and context > 5 * segment:
        # These segments run one by one, which is slow, and after the first each adds the same.
        two, three = peak(2 * segment), peak(3 * segment)
        whole = two + (three - two) * (math.ceil(context / segment) - 2)
    else:
        whole = peak(context)
    gradients = sum(tensor.nbytes for tensor in model.trained_tensors().values())
    return max(0, whole - gradients)
