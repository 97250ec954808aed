"""What happens between steps: logging, validation, checkpoints, and stopping on a signal."""

import signal
import sys
import time
from collections.abc import Callable
from typing import Any, cast

import lightning as L
import torch
from tqdm import tqdm

from common.base.terminal import progress_bar
from common.config.training import TrainingConfig
from common.errors import SIGNALLED, STOP_SIGNALS
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.train.hardware import peak_flops
from common.train.module import TrainingModule
from common.train.runaway import RunawayWatch


class Monitor(L.Callback):
    """One callback, since the order matters: a checkpoint must come after its step's metrics.

    Args:
        advice: what to do about a gradient that has been too large since a given step.
        label: what the progress bar says.
    """

    def __init__(
        self, config: TrainingConfig, advice: Callable[[int | None], str], label: str
    ) -> None:
        self.keys, self.saves = config.trainer, config.checkpoint
        self.run = RunFolder(config.out)
        self.heartbeat = self.run.heartbeat
        self.checkpoints = Checkpoints(self.run.checkpoints)
        self.watch = RunawayWatch(config.trainer.gradient_norm_limit)
        self.advice, self.label = advice, label
        self.handlers: dict[int, Any] = {}
        self.progress = tqdm(disable=True)
        self.shown: dict[str, str] = {}

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        module = cast(TrainingModule, pl_module)
        SIGNALLED.clear()
        # Replace Lightning's handler, which would exit 0 between micro-batches without saving.
        self.handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        self.progress = progress_bar(
            self.label,
            total=module.steps,
            initial=module.step,
            unit="step",
            smoothing=0.05,
            disable=not (self.keys.enable_progress_bar and trainer.is_global_zero),
        )
        peak = peak_flops(module.device, trainer.precision)
        flops = module.model.flops_per_token(module.batches.source.context)
        self.peak_tokens_per_second = peak and flops and peak * trainer.world_size / flops
        self.timed_tokens, self.timed_since = module.tokens, time.perf_counter()
        self.first_step: tuple[int, float] | None = None
        self.heartbeat.update("training", step=module.step, steps=module.steps)

    def on_train_batch_end(
        self,
        trainer: L.Trainer,
        pl_module: L.LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        module = cast(TrainingModule, pl_module)
        if (batch_idx + 1) % module.batches.accumulation:
            return
        module.require_finite()
        # A signal may reach one rank alone, and all must stop at the same step.
        shares = torch.tensor([float(module.loss_share), module.tokens_share, SIGNALLED.is_set()])
        loss, tokens, stopping = module.sum_over_ranks(shares).tolist()
        module.tokens += round(tokens)
        step, ended = module.step, time.perf_counter()
        speed = (module.tokens - self.timed_tokens) / (ended - self.timed_since)
        self.heartbeat.update(
            "training",
            step=step,
            loss=loss,
            tokens_per_second=speed,
            seconds_per_step=self._seconds_per_step(step, ended),
        )

        def due(every: int | None) -> bool:
            return step == module.steps or (every is not None and step % every == 0)

        validates = due(self.keys.val_check_interval)
        if validates or due(self.keys.log_every_n_steps):
            self._log(trainer, module, loss, speed, validate=validates)
            self.timed_tokens, self.timed_since = module.tokens, ended
        warning = self.watch.observe(float(module.grad_norm), step, module.steps)
        if warning and trainer.is_global_zero:
            self.run.update_record(warning=warning)
            self.progress.write(f"Warning: {warning} {self.advice(step)}", file=sys.stderr)
        if due(self.saves.every) or due(self.saves.keep_every) or stopping:
            self.heartbeat.update("saving")
            trainer.save_checkpoint(self.checkpoints.path(step), weights_only=False)
            if trainer.is_global_zero:
                self.checkpoints.prune(step, self.run.record().get("keep_every", ()))
        trainer.should_stop = bool(stopping)
        self.heartbeat.update("saving" if step == module.steps else "training")
        self.shown |= {"loss": f"{loss:.3f}", "tokens/s": f"{speed:,.0f}"}
        self.progress.set_postfix(self.shown, refresh=False)
        self.progress.update()
        self.timed_since += time.perf_counter() - ended

    def close(self) -> None:
        self.progress.close()
        for number, handler in self.handlers.items():
            # Lightning restores the handlers that it replaced itself.
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)

    def _seconds_per_step(self, step: int, now: float) -> float | None:
        """Return the mean of this launch, without its first step, which compiles and warms up."""
        if self.first_step is None:
            self.first_step = step, now
            return None
        first, ended = self.first_step
        return (now - ended) / (step - first)

    def _log(
        self, trainer: L.Trainer, module: TrainingModule, loss: float, speed: float, validate: bool
    ) -> None:
        row = {
            "train/loss": loss,
            "tokens": module.tokens,
            "tokens_per_second": speed,
            "learning_rate": module.learning_rate,
            "grad_norm": float(module.grad_norm),
        }
        if self.peak_tokens_per_second:
            row["mfu"] = speed / self.peak_tokens_per_second
        if validate:
            self.heartbeat.update("validating")
            self.progress.set_description_str(f"{self.label} (validating)")
            row |= module.validate()
            self.progress.set_description_str(self.label)
            self.shown["val"] = f"{row['val/loss']:.3f}"
        if trainer.is_global_zero:
            self.run.log({"step": module.step} | row)
            for logger in trainer.loggers:
                logger.log_metrics(row, module.step)
            if validate:
                warning = module.model.validation_warning(row, module.step, module.steps)
                self._note_validation(warning)

    def _note_validation(self, warning: str | None) -> None:
        """The record holds the last validation's warning, so that a run that recovers has none."""
        if warning:
            self.progress.write(f"Warning: {warning}", file=sys.stderr)
        if warning != self.run.record().get("validation_warning"):
            self.run.update_record(validation_warning=warning)

    def _on_signal(self, *_: object) -> None:
        SIGNALLED.set()
