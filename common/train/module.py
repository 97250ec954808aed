"""The LightningModule: what happens in a step, and in a validation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from common.base.device import gpu_memory, memory_of
from common.base.files import require_format
from common.base.launch import from_first_rank
from common.base.loss import IGNORED
from common.base.products import fast_attention
from common.config.training import TrainingConfig
from common.data.batches import Batch, Batches
from common.data.prefetch import built_ahead
from common.data.source import Source
from common.errors import RunFailedError, UserError
from common.runs.checkpoints import CHECKPOINT_FORMAT
from common.runs.resuming import Start
from common.train.footprint import can_defer_reduction
from common.train.model import Trainable
from common.train.optimizers import build_optimizer
from common.train.parallelize import parallelize
from common.train.runaway import DivergedError


class TrainingModule(L.LightningModule):
    """Trains `model` from `start` up to the config's last step.

    Samples and learning rates are functions of the step, so a checkpoint needs only the step,
    the weights and the optimizer. Lightning's own counters start from zero in every launch, which
    lets a run resume with another device count or accumulation.
    """

    def __init__(
        self,
        model: Trainable,
        batches: Batches,
        config: TrainingConfig,
        start: Start,
        *,
        checkpointing: bool,
        workers: int,
    ) -> None:
        super().__init__()
        self.model, self.batches, self.config, self.start = model, batches, config, start
        self.checkpointing, self.workers = checkpointing, workers
        self.steps = config.trainer.max_steps
        self.loaders = ExitStack()
        self.learning_rate = 0.0
        self.tokens = 0  # over all steps and ranks
        self.batch_tokens = 0
        self.defers = False  # FSDP reduces the gradients only after a step's last micro-batch
        # For the last finished step. The `_share` values are this rank's part.
        self.tokens_share = 0
        self.loss_share, self.grad_norm = torch.zeros(()), torch.zeros(())

    @property
    def step(self) -> int:
        """The optimizer steps done, over all launches."""
        return self.start.step + self.trainer.global_step

    def setup(self, stage: str) -> None:
        """Start where rank 0 does, which alone has verified the checkpoints."""
        out, self.start = from_first_rank((self.config.out, self.start))
        if out != self.config.out:  # each rank runs a sweep's jobs, and one failed on rank 0 alone
            raise RunFailedError(f"This rank trains {self.config.out}, and rank 0 trains {out}.")

    def configure_model(self) -> None:
        mesh = None if self.device_mesh is None else self.device_mesh["data_parallel"]
        capacity = gpu_memory(self.device) or memory_of(self.device)
        self.defers = mesh is not None and can_defer_reduction(self.model, capacity)
        mixed = self.trainer.precision == "bf16-mixed"
        parallelize(self.model, self.checkpointing, self.config.compile, mesh, mixed)

    def train_dataloader(self) -> Iterator[Batch]:
        batches = built_ahead(self.batches, range(self.start.step, self.steps), self.workers)
        return self.loaders.enter_context(closing(batches))

    def close(self) -> None:
        self.loaders.close()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.config.optimizer, self.model)

    def on_train_start(self) -> None:
        """On a CPU, a loaded optimizer state is still mapped from a file that will be deleted."""
        for state in self.trainer.optimizers[0].state.values():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.is_cpu:
                    state[name] = value.clone()

    def on_before_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        """Count on the host, and pin, so that neither the count nor the copy waits for a GPU."""
        self.batch_tokens = batch.tokens
        batch = batch._replace(arguments=self.model.host_arguments(*batch.tensors))
        if self.device.type != "cuda":
            return batch
        return tree_map_only(Tensor, Tensor.pin_memory, batch)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if self.defers:  # Lightning does this for DDP alone
            sharded: Any = self.model
            sharded.set_requires_gradient_sync((batch_idx + 1) % self.batches.accumulation == 0)
        if batch_idx % self.batches.accumulation == 0:
            self.learning_rate = self._next_rate()
            for group in self.trainer.optimizers[0].param_groups:
                share = group.get("lr_share", 1.0)
                undone = share if group.get("same_final_lr") else None
                group["lr"] = share * self._next_rate(undone)
            self.model.begin_step(self.step + 1)
            self.loss_share, self.tokens_share = torch.zeros((), device=self.device), 0

    def _next_rate(self, share: float | None = None) -> float:
        """Return the next step's rate, with a final rate that multiplying by `share` restores."""
        keys, step = self.config.optimizer, self.step + 1
        final = min(1.0, keys.final_lr_share / share) if share else None
        rate = keys.learning_rate(step, self.steps, final)
        return self.start.ramp.limit(rate, step) if self.start.ramp else rate

    def training_step(self, batch: Batch) -> Tensor:
        self.attention = partial(fast_attention, *batch.tensors)
        with self.attention():
            score = self.model.score(*batch.tensors, **batch.arguments or {})
        count = max(1, batch.step_targets)
        self.loss_share += score.loss.detach() / count
        self.tokens_share += self.batch_tokens
        objective = score.loss if score.penalty is None else score.loss + score.penalty
        # Lightning averages over micro-batches and ranks, and these shares should add up.
        return objective / count * (self.batches.accumulation * self.batches.world_size)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self.attention():  # a block that is recomputed must keep the same tensors
            super().backward(loss, *args, **kwargs)

    def configure_gradient_clipping(
        self, optimizer: torch.optim.Optimizer, *_: object, **__: object
    ) -> None:
        """Lightning's own clipping refuses a fused optimizer under mixed precision."""
        if hasattr(optimizer, "drop_locked_gradients"):
            optimizer.drop_locked_gradients()
        limit = self.config.trainer.gradient_clip_val or torch.inf
        norm: Any = torch.nn.utils.clip_grad_norm_(self.parameters(), limit)
        self.grad_norm = norm if self.device_mesh is None else norm.full_tensor()

    def require_finite(self) -> None:
        """Call after a step, before any of it is logged or saved: it waits for the device."""
        if not self.grad_norm.isfinite():
            step = self.step
            raise DivergedError(f"The loss or its gradient is not finite at step {step}.", step)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the loss in nats per token, and the top-1 accuracy.

        A mixture also reports them per part. Its totals weight the parts as training does.
        Each of the model's controls adds its own total loss.
        """
        metrics = self._validate_on(lambda source: source)
        for name, control in self.model.controls().items():
            metrics[f"val/{name}_loss"] = self._validate_on(control)["val/loss"]
        return metrics

    def _validate_on(self, changed: Callable[[Source], Source]) -> dict[str, float]:
        if not (parts := self.batches.source.parts()):
            return _per_target(self._validation_sums(changed(self.batches.source)))
        metrics: dict[str, float] = {}
        mixed = torch.zeros(3, dtype=torch.float64)
        for name, (source, share) in parts.items():
            sums = self._validation_sums(changed(source))
            metrics |= {f"{key}/{name}": value for key, value in _per_target(sums).items()}
            mixed += share * sums / source.validation_samples
        return _per_target(mixed) | metrics

    def _validation_sums(self, source: Source) -> Tensor:
        """Return [3]: the nats, the right guesses and the targets, over all ranks."""
        totals = torch.zeros(3, dtype=torch.float64)
        self.eval()
        for batch in replace(self.batches, source=source).validation():
            with self.trainer.precision_plugin.forward_context():
                score = self.model.score(*(tensor.to(self.device) for tensor in batch.tensors))
            totals += torch.tensor(
                [float(x) for x in (score.loss, score.correct, (batch.targets != IGNORED).sum())]
            )
        self.train()
        totals = self.sum_over_ranks(totals.float()).cpu()
        if not totals[0].isfinite():
            raise DivergedError(f"The validation loss is not finite at step {self.step}.")
        return totals

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        return self.trainer.strategy.reduce(tensor.to(self.device, copy=True), reduce_op="sum")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]
        checkpoint.update(format=CHECKPOINT_FORMAT, global_step=self.step, tokens=self.tokens)
        for key in self._frozen():
            checkpoint["state_dict"].pop(key, None)
        checkpoint.update(self.model.checkpoint_extras())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require_format("The checkpoint", checkpoint.get("format"), CHECKPOINT_FORMAT)
        if checkpoint["global_step"] != self.start.step:
            raise UserError(
                f"The checkpoint named for step {self.start.step} holds step "
                f"{checkpoint['global_step']}.",
                "Restore its original file name.",
            )
        self.model.require_resumable(checkpoint)
        self.tokens = checkpoint["tokens"]
        checkpoint["state_dict"].update(self._frozen())

    def _frozen(self) -> dict[str, Tensor]:
        """Return the weights that are not trained, and so stay out of checkpoints."""
        named = self.named_parameters(remove_duplicate=False)
        return {key: parameter for key, parameter in named if not parameter.requires_grad}


def _per_target(sums: Tensor) -> dict[str, float]:
    loss, correct, count = sums.tolist()
    return {"val/loss": loss / count, "val/accuracy": correct / count}
