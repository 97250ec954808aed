"""A training run from start to end: check, prepare, fit, save.

`common.runs.resuming` decides where a launch starts, `module.py` takes the steps, and `monitor.py`
logs, validates and saves between them.
"""

import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Generic

import torch

from common.base.atomic import error_number, keep_others, written_aside
from common.base.checksums import add_checksums, has_damaged_weights
from common.base.device import gpu_memory, naming_lost_ranks
from common.base.launch import has_outside_launcher
from common.base.products import fast_products
from common.data.batches import Batches
from common.errors import RunFailedError, RunStoppedError, first_line
from common.runs import resuming
from common.runs.checkpoints import Checkpoints, read_checkpoint
from common.runs.folder import RunFolder
from common.runs.resuming import Start
from common.tasks.building import build_source
from common.train import hardware, provenance
from common.train.footprint import require_room
from common.train.hooks import Config, Model, ModelHooks
from common.train.loggers import build_loggers, close_loggers
from common.train.module import TrainingModule
from common.train.monitor import Monitor
from common.train.optimizers import muon_matrices
from common.train.runaway import DivergedError, general_advice
from common.train.sizing import Sizer, shape_of
from common.train.trainer import build_trainer, require_ranks


def train(hooks: ModelHooks[Config, Model], alone: bool = False) -> dict[str, float]:
    """Start, resume or skip the run of `hooks.config`. On rank 0, return its last metrics.

    Args:
        alone: this process trains by itself, also if it is one of a launcher's ranks.
    """
    hardware.tune_process()
    training = Training(hooks)
    run, is_first = training.run, training.trainer.is_global_zero
    if not alone:
        require_ranks(training.trainer)
    resuming.require_own_folder(hooks.config)
    if not _is_complete(run):
        if run.is_finished() and is_first:
            print(f"{run.model} is damaged, and is written again.", file=sys.stderr)
        run.require_writable()
        with training.monitor.heartbeat.beating() if is_first else nullcontext():
            training.prepare()
            with run.locked() if is_first else nullcontext(), _disk_errors(run):
                # Another launch may have used the folder while this one prepared its data.
                resuming.require_own_folder(hooks.config)
                if not _is_complete(run):
                    with training.fast_products():
                        training.fit()
    elif is_first and not alone:
        print(f"{run.path} is finished, so nothing is trained or read again.", file=sys.stderr)
    return (run.metrics() or [{}])[-1] if is_first else {}


class Training(Generic[Config, Model]):
    """One launch of a run. The constructor checks every setting quickly, and writes nothing."""

    def __init__(self, hooks: ModelHooks[Config, Model]) -> None:
        self.hooks = hooks
        self.config = config = hooks.config
        self.run = RunFolder(config.out)
        self.monitor = Monitor(config, advice=self._advice, label=hooks.label)
        self.trainer = build_trainer(config.trainer, [self.monitor])
        self.checkpoints = Checkpoints(self.run.checkpoints, verify=self.trainer.is_global_zero)
        config.optimizer.find_class()
        self.checkpointing = config.activation_checkpointing
        self.data_version = resuming.data_version(config)
        self.batches = Batches(
            build_source(config.data, self.data_version),
            seed=config.seed,
            batch_size=config.data.batch_size,
            micro_batch_limit=config.data.micro_batch_size,
            rank=self.trainer.global_rank,
            world_size=self.trainer.num_devices * self.trainer.num_nodes,
        )

    def prepare(self) -> None:
        """Try the model on the meta device, and only then prepare the data, which may take long."""
        config = self.config
        if self.trainer.is_global_zero:
            device = hardware.name_of(self.trainer.strategy.root_device)
            print(f"Training on {self.batches.world_size} x {device}.", file=sys.stderr)
        self.tokenizer = self.hooks.load_tokenizer().for_data_version(self.data_version)
        shape = shape_of(self.hooks, self.tokenizer, self.checkpointing)
        self.parameters = sum(parameter.numel() for parameter in shape.parameters())
        self.width = shape.width()
        if config.optimizer.name == "muon":
            self._announce_muon(shape)
        self._fit_to_device(shape)
        start = resuming.find_start(config, self.checkpoints)
        resuming.require_same_order(start, config, self.tokenizer)
        if start.weights_from:
            self.hooks.take_weights(shape, start.weights_from, self.tokenizer)
        self.fingerprint = self.batches.source.prepare(self.tokenizer, config.samples)
        if self.trainer.is_global_zero:
            self.batches.source.print_plan(config.samples)

    def fast_products(self) -> AbstractContextManager[object]:
        tokens = self.batches.micro_batch_size * self.batches.source.context
        return fast_products(self.trainer.strategy.root_device, tokens, self.width)

    def fit(self) -> None:
        """Train until the last step or a signal. Only rank 0 writes the folder."""
        start = resuming.find_start(self.config, self.checkpoints)
        if start.checkpoint and not start.parent:
            resuming.require_same_data(self.run, self.fingerprint)
        if not self.trainer.is_global_zero:
            self.hooks.await_inputs(self.tokenizer)
            # Lightning kills rank 0 if another rank exits with an error, so rank 0 reports it.
            with suppress(DivergedError):
                self._run_steps(self._build_module(start))
            # Rank 0 may still be writing the model. A sweep's next job needs it, and srun kills
            # the tasks that outlive the first by long.
            while self.run.is_locked():
                time.sleep(0.2)
            # Each of a launcher's ranks runs the whole sweep, so all must agree on a job's outcome.
            # A pilot's rank 0 may have deleted the folder by now.
            if has_outside_launcher() and (record := self.run.record()).get("status") == "failed":
                raise RunFailedError(record["error"])
            return

        self.hooks.make_inputs(self.tokenizer)
        module = self._build_module(start)
        self._begin(start)
        try:
            self.trainer.loggers = build_loggers(
                self.config.logger, self.config.to_dict(), self.run
            )
            self._run_steps(module)
            is_done = module.step == module.steps
            if is_done:
                self._save_model(module)
            self.run.update_record(status="done" if is_done else "interrupted")
        except Exception as error:
            diverged = isinstance(error, DivergedError)
            with suppress(OSError):
                self.run.update_record(status="failed", error=first_line(error), diverged=diverged)
            if isinstance(error, DivergedError):
                advice = self._advice(self.monitor.watch.suspect_since or error.since)
                raise RunFailedError(f"{error} Earlier checkpoints are kept. {advice}") from None
            raise
        finally:
            close_loggers(self.trainer.loggers, self.run.record()["status"])
        if not is_done:
            raise RunStoppedError(
                f"Stopped and saved at step {module.step}. Run the same command to resume."
            )

    def _announce_muon(self, shape: Model) -> None:
        count = sum(matrix.numel() for matrix in muon_matrices(shape))
        if self.trainer.is_global_zero:
            print(f"Muon trains {count:,} of {self.parameters:,} parameters.", file=sys.stderr)

    def _fit_to_device(self, shape: Model) -> None:
        """Refuse a model that cannot run here, and settle the keys that are `auto`."""
        device, batches = self.trainer.strategy.root_device, self.batches
        mixed = self.trainer.precision.startswith("bf16")
        sizer = Sizer(self.hooks, self.tokenizer, batches, gpu_memory(device), mixed)
        require_room(shape, sizer.shards, batches.micro_batch_size * batches.source.context, device)
        self.hooks.try_device(shape, device)
        if self.config.has_auto_sizing:
            sizing = sizer.choose()
            self.batches = replace(batches, micro_batch_limit=sizing.micro_batch_size)
            self.checkpointing = sizing.activation_checkpointing
            if self.trainer.is_global_zero:
                print(f"Each device trains on {sizing.describe()}.", file=sys.stderr)

    def _build_module(self, start: Start) -> TrainingModule:
        torch.manual_seed(self.config.seed)
        model = self.hooks.build_model(self.tokenizer)
        self.hooks.initialize(model, self.batches.source, self.fingerprint)
        if start.weights_from:
            self.hooks.take_weights(model, start.weights_from, self.tokenizer)
        return TrainingModule(
            model,
            self.batches,
            self.config,
            start,
            checkpointing=self.checkpointing,
            workers=self.hooks.workers(),
        )

    def _begin(self, start: Start) -> None:
        record, facts = self.run.record(), start.describe()
        if every := self.config.checkpoint.keep_every:  # an earlier launch's milestones stay too
            facts["keep_every"] = sorted({*record.get("keep_every", ()), every})
        self.run.begin(
            self.config.to_dict(),
            step=start.step,
            history=start.history,
            id=record.get("id") or uuid.uuid4().hex[:16],
            parameters=self.parameters,
            steps=self.config.trainer.max_steps,
            data_fingerprint=self.fingerprint,
            validation_fingerprint=provenance.validation(self.batches.source, self.tokenizer),
            data_version=self.data_version,
            versions=provenance.versions(),
            commit=provenance.commit(),
            hardware=hardware.describe(self.trainer.strategy.root_device, self.batches.world_size),
            **facts,
        )

    def _run_steps(self, module: TrainingModule) -> None:
        hardware.allow_tf32(self.trainer.precision)
        self.trainer.accumulate_grad_batches = self.batches.accumulation
        try:
            with naming_lost_ranks():
                self.trainer.fit(module, ckpt_path=module.start.checkpoint, weights_only=True)
        finally:
            module.close()
            self.monitor.close()

    def _save_model(self, module: TrainingModule) -> None:
        if module.device_mesh is not None:  # a sharded model's weights are whole in its checkpoint
            last = self.checkpoints.path(module.steps)
            module = self._build_module(Start(module.steps, last))
            saved = read_checkpoint(last)
            module.on_load_checkpoint(saved)
            module.load_state_dict(saved["state_dict"])
        with written_aside(self.run.model) as folder:
            module.model.save_pretrained(folder)
            add_checksums(folder)
            self.tokenizer.save(folder)
            keep_others(self.run.model, folder)

    def _advice(self, since: int | None) -> str:
        return self.hooks.instability() or general_advice(since)


def _is_complete(run: RunFolder) -> bool:
    return run.is_finished() and not has_damaged_weights(run.model)


@contextmanager
def _disk_errors(run: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if error_number(error) is None:
            raise
        raise RunFailedError(
            f"{run.path} cannot be written: {first_line(error)}. Earlier checkpoints are kept. "
            "Free some space, and run the same command to resume."
        ) from None
