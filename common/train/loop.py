"""A training run from start to end: check, prepare, fit, save."""

import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from common.base.atomic import error_number, keep_others, written_aside
from common.base.checksums import add_checksums, has_damaged_weights
from common.base.device import gpu_memory
from common.cli.defaults import current_version
from common.config.data import WithTokenizer
from common.config.training import Trainer, TrainingConfig
from common.config.values import Values
from common.data.batches import Batches
from common.data.shards import DATA_VERSION
from common.data.tokenizer import Tokenizer
from common.errors import (
    RunFailedError,
    RunStoppedError,
    UserError,
    first_line,
)
from common.moved import renamed
from common.runs.checkpoints import Checkpoints, read_checkpoint
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from common.tasks.source import build_source
from common.train import hardware, provenance
from common.train.branching import (
    parents_step,
    ramp_of_branch,
    require_same_data,
    start_of_branch,
    with_ramp,
)
from common.train.footprint import Footprint, can_defer_reduction, require_room
from common.train.loggers import build_loggers, close_loggers
from common.train.model import Trainable
from common.train.module import TrainingModule
from common.train.monitor import Cadence, Monitor
from common.train.parallelize import parallelize
from common.train.runaway import DivergedError, general_advice
from common.train.sizing import Sizing, choose_sizing
from common.train.trainer import build_trainer, require_ranks
from common.train.validation import validation_fingerprint

# What the caller gave the loop: a typed config, or a plain dict. Its hooks get the same.
Config = TypeVar("Config", bound=TrainingConfig | Values)
Metrics = dict[str, float]


def _named_tokenizer(config: TrainingConfig | Values) -> Tokenizer:
    return Tokenizer(WithTokenizer.view(config).tokenizer.name)


@dataclass(frozen=True)
class ModelHooks(Generic[Config]):
    """What the loop is to train.

    Args:
        build_model: also called on the meta device, to check the config before any long work.
            It reads no data and starts no training.
        make_inputs: writes whatever the model needs into the run folder.
        activation_bytes: estimates them from the meta model, micro-batch size, context and bf16.
        try_device: given the meta model, refuses a device that it cannot run on.
        instability: returns advice if the config has a known cause of exploding gradients.
        await_inputs: what the other ranks do while rank 0 runs `make_inputs`.
        initialize: sets what depends on the data, in the model that is to be trained.
        take_weights: loads the weights of `init_from`, unless they do not fit. It is also called
            with the model on the meta device, where it only checks.
        flops: returns the FLOPs of the whole run, for a dry run.
        workers: how many processes build the samples ahead.
        label: what the progress bar says.
    """

    build_model: Callable[[Config, Tokenizer], Trainable]
    load_tokenizer: Callable[[Config], Tokenizer] = _named_tokenizer
    make_inputs: Callable[[Config, Tokenizer], None] | None = None
    activation_bytes: Callable[[Any, int, int, bool], int] = lambda *_: 0
    try_device: Callable[[Any, torch.device], None] = lambda *_: None
    instability: Callable[[Config], str | None] = lambda _: None
    await_inputs: Callable[[Config, Tokenizer], None] | None = None
    initialize: Callable[[Any, Config, Tokenizer], None] | None = None
    take_weights: Callable[[Any, Parent, Tokenizer], None] | None = None
    flops: Callable[[Config], float] | None = None
    workers: Callable[[Config], int] = lambda _: 0
    label: str = "Training"


__getattr__ = renamed(__name__, Method=ModelHooks)


def train(config: Config, method: ModelHooks[Config], alone: bool = False) -> Metrics:
    """Start, resume or skip the run of `config`, and return its last metrics.

    Args:
        alone: this process trains by itself, also if it is one of a launcher's ranks.
    """
    hardware.tune_process()
    keys = TrainingConfig.view(config)
    run, values = RunFolder(keys.out), keys.given()
    training = Training(config, run, method)
    if not alone:
        require_ranks(training.trainer)
    if training.parent:
        training.parent.require_apart(run)
    run.require_same_run(values)
    if not _is_complete(run):
        if run.is_finished() and training.trainer.is_global_zero:
            print(f"{run.model} is damaged, and is written again.", file=sys.stderr)
        run.require_writable()
        training.prepare()
        # Only rank 0 writes the folder.
        with run.locked() if training.trainer.is_global_zero else nullcontext():
            run.require_same_run(values)
            if not _is_complete(run):
                with _disk_errors(run):
                    training.fit()
    elif training.trainer.is_global_zero and not alone:
        print(f"{run.path} is finished, so nothing is trained or read again.", file=sys.stderr)
    return (run.metrics() or [{}])[-1] if training.trainer.is_global_zero else {}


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


class Training(Generic[Config]):
    """One training run. The constructor validates every setting quickly, and writes nothing.

    Args:
        trainer: keys to use in place of the config's.
    """

    def __init__(
        self,
        config: Config,
        run: RunFolder,
        method: ModelHooks[Config],
        trainer: Trainer | None = None,
    ) -> None:
        self.given, self.run, self.method = config, run, method
        self.config = keys = TrainingConfig.parse(config)
        settings, data = trainer or keys.trainer, keys.data
        self.parent, saves = Parent.of(keys), (keys.checkpoint.every, keys.checkpoint.keep_every)
        cadence = Cadence(settings.log_every_n_steps, settings.val_check_interval, *saves)
        bar, limit = settings.enable_progress_bar, settings.gradient_norm_limit
        self.monitor = Monitor(run, cadence, bar, limit, self._advice, method.label)
        self.trainer = build_trainer(settings, self.monitor)
        keys.optimizer.find_class()
        sizes = data.batch_size, data.micro_batch_size
        ranks = self.trainer.global_rank, self.trainer.num_devices * self.trainer.num_nodes
        self.batches = Batches(build_source(data.source_keys()), keys.seed, *sizes, *ranks)
        self.checkpointing = keys.activation_checkpointing
        self.checkpoints = Checkpoints(run.checkpoints)
        self.ramp: Values | None = None

    def build_shape(self) -> Any:
        """Load the tokenizer, and try the model on the meta device."""
        self.tokenizer = self.method.load_tokenizer(self.given)
        return self._shape(self.checkpointing)

    def _shape(self, checkpointing: bool) -> Any:
        with torch.device("meta"):
            model = self.method.build_model(self.given, self.tokenizer)
        return parallelize(model, checkpointing)

    def footprint(self, sizing: Sizing, room: int | None, mixed: bool) -> Footprint:
        """Estimate what one device of `room` bytes holds. It needs `build_shape`'s tokenizer."""
        model = self._shape(sizing.activation_checkpointing)
        batches = replace(self.batches, micro_batch_limit=sizing.micro_batch_size)
        size, context = batches.micro_batch_size, batches.source.context
        activations = self.method.activation_bytes(model, size, context, mixed)
        shards = batches.world_size if self.config.trainer.strategy == "fsdp" else 1
        defers = batches.accumulation > 1 and can_defer_reduction(model, room)
        return Footprint.of(model, shards, activations, defers)

    def size_for(self, room: int | None, mixed: bool) -> Sizing:
        """Settle the keys that are `auto`, for a GPU of `room` bytes."""

        def needed(sizing: Sizing) -> int | None:
            footprint = self.footprint(sizing, room, mixed)
            return sum(footprint) if footprint.activations else None

        sequences = self.batches.batch_size // self.batches.world_size
        filling = getattr(self._shape(False), "filling_batch", lambda: 1)()
        sizing = choose_sizing(self.config, sequences, room, needed, filling)
        self.batches = replace(self.batches, micro_batch_limit=sizing.micro_batch_size)
        self.checkpointing = sizing.activation_checkpointing
        return sizing

    def prepare(self) -> None:
        """Prepare the data, once the model is known to be sound."""
        model, batches = self.build_shape(), self.batches
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        shards = batches.world_size if self.config.trainer.strategy == "fsdp" else 1
        tokens = batches.micro_batch_size * batches.source.context
        require_room(model, shards, tokens, self.trainer.strategy.root_device)
        self.method.try_device(model, self.trainer.strategy.root_device)
        if self.config.has_auto_sizing:
            room = gpu_memory(self.trainer.strategy.root_device)
            sizing = self.size_for(room, self.trainer.precision.startswith("bf16"))
            if self.trainer.is_global_zero:
                print(f"Each device trains on {sizing.describe()}.", file=sys.stderr)
        resumes = self.checkpoints.newest()
        self.data_version = self.run.data_version(DATA_VERSION) if resumes else DATA_VERSION
        if self.parent and not resumes:  # with a checkpoint of its own, it needs no parent
            self._check_parent(self.parent, model)
        self.batches.source.use_version(self.data_version)
        self.fingerprint = self.batches.source.prepare(self.tokenizer, self.config.samples)
        if self.trainer.is_global_zero:
            self.batches.source.print_plan(self.config.samples)

    def _check_parent(self, parent: Parent, shape: Any) -> None:
        if parent.is_resumed:
            step = start_of_branch(parent, self.config)[1]
            self.data_version = parent.run.data_version(DATA_VERSION)
            require_same_data(parent, self.config, self.tokenizer, step)
        elif self.method.take_weights is None:
            raise UserError("This model cannot start from other weights.", "Leave out init_from=.")
        else:
            self.method.take_weights(shape, parent, self.tokenizer)

    def fit(self) -> None:
        checkpoints = self.checkpoints
        first_step, record = checkpoints.newest(), self.run.record()
        start = checkpoints.path(first_step) if first_step else None
        if first_step and record.get("data_fingerprint") != self.fingerprint:
            raise UserError(
                f"The corpus or the tokenizer has changed since {self.run.path} began.",
                "Restore it to resume, or choose another out=.",
            )
        parent, history = None if first_step else self.parent, None
        self.ramp = record.get("ramp")
        if parent and parent.is_resumed:
            (start, first_step), history = start_of_branch(parent, self.config), parent.run
            self.ramp = ramp_of_branch(parent, self.config, first_step)
        if not self.trainer.is_global_zero:
            if self.method.await_inputs:
                self.method.await_inputs(self.given, self.tokenizer)
            # Lightning kills rank 0 if another rank exits with an error, so rank 0 reports it.
            with suppress(DivergedError):
                self._run_steps(self._build_module(first_step), start)
            return

        if self.method.make_inputs:
            self.method.make_inputs(self.given, self.tokenizer)
        module = self._build_module(first_step)
        self.run.begin(
            self.config.given(),
            first_step,
            history,
            id=record.get("id") or uuid.uuid4().hex[:16],
            parameters=self.parameters,
            steps=module.steps,
            data_fingerprint=self.fingerprint,
            validation_fingerprint=validation_fingerprint(self.batches.source, self.tokenizer),
            data_version=self.data_version,
            defaults=record.get("defaults", 1) if record else current_version(),
            versions=provenance.versions(),
            commit=provenance.commit(),
            hardware=hardware.describe(self.trainer.strategy.root_device, self.batches.world_size),
            **self._lineage(parent, first_step),
        )
        try:
            self.trainer.loggers = build_loggers(self.config, self.run)
            step = self._run_steps(module, start)
            if step == module.steps:
                with written_aside(self.run.model) as folder:
                    self._whole_model(module, checkpoints).save_pretrained(folder)
                    add_checksums(folder)
                    self.tokenizer.save(folder)
                    keep_others(self.run.model, folder)
            self.run.update_record(status="done" if step == module.steps else "interrupted")
        except Exception as error:
            with suppress(OSError):
                cause = {"error": first_line(error), "diverged": isinstance(error, DivergedError)}
                self.run.update_record(status="failed", **cause)
            if isinstance(error, DivergedError):
                advice = self._advice(self.monitor.watch.suspect_since or error.since)
                raise RunFailedError(f"{error} Earlier checkpoints are kept. {advice}") from None
            raise
        finally:
            close_loggers(self.trainer.loggers, self.run.record()["status"] == "done")
        if step < module.steps:
            raise RunStoppedError(
                f"Stopped and saved at step {step}. Run the same command to resume."
            )

    def _lineage(self, parent: Parent | None, first_step: int) -> Values:
        """Return what run.json says of the parent and the milestones, beyond earlier launches'."""
        record, every = self.run.record(), self.config.checkpoint.keep_every
        facts: Values = {"ramp": self.ramp} if self.ramp else {}
        if parent:
            facts["parent"] = parent.describe(first_step or parents_step(parent))
        if every:
            facts["keep_every"] = sorted({*record.get("keep_every", ()), every})
        return facts

    def _advice(self, since: int | None) -> str:
        return self.method.instability(self.given) or general_advice(since)

    def _whole_model(self, module: TrainingModule, checkpoints: Checkpoints) -> Any:
        """A sharded model's weights are whole in its last checkpoint."""
        if module.device_mesh is None:
            return module.model
        whole = self._build_module(module.steps)
        saved = read_checkpoint(checkpoints.path(module.steps))
        whole.on_load_checkpoint(saved)
        whole.load_state_dict(saved["state_dict"])
        return whole.model

    def _build_module(self, first_step: int) -> TrainingModule:
        torch.manual_seed(self.config.seed)
        model = self.method.build_model(self.given, self.tokenizer)
        if self.method.initialize:
            self.method.initialize(model, self.given, self.tokenizer)
        if self.parent and self.method.take_weights and not first_step:
            self.method.take_weights(model, self.parent, self.tokenizer)
        steps, clip = self.config.trainer.max_steps, self.config.trainer.gradient_clip_val
        how = self.checkpointing, self.config.compile, self.method.workers(self.given)
        optimizer = with_ramp(self.config.optimizer, self.ramp)
        return TrainingModule(model, self.batches, optimizer, steps, clip, first_step, *how)

    def _run_steps(self, module: TrainingModule, start: Path | None) -> int:
        """Train until the last step or a signal, and return the step reached."""
        hardware.allow_tf32(self.trainer.precision)
        self.trainer.accumulate_grad_batches = self.batches.accumulation
        try:
            self.trainer.fit(module, ckpt_path=start, weights_only=True)
        finally:
            module.close()
            self.monitor.close()
        return module.step
