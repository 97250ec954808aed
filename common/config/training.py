"""The keys of the training loop."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from common.base.plugins import find_subclass
from common.config.data import Data, NiahFwe
from common.config.estimate import Estimated
from common.config.fields import (
    AS_LIST,
    AS_TEXT,
    FREE,
    Advice,
    Count,
    Flag,
    Fraction,
    ImportPath,
    Length,
    Limit,
    Location,
    NonNegative,
    Pair,
    Positive,
    Seed,
    Several,
    Whole,
)
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError

if TYPE_CHECKING:
    import torch

WSD_WARMUP_STEPS = 100


class Optimizer(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """The optimizer. [`muon`](training.md#muon) trains the hidden matrices with Muon, and the other
    weights with AdamW."""
    target: ImportPath = Field("adamw", alias="_target_")
    """AdamW's class: `adamw` for torch's, or the import path of a subclass of it."""
    lr: Positive
    """The peak learning rate."""
    betas: Pair[Annotated[float, Field(ge=0, le=0.999999)]] = Field([0.9, 0.95])
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.1
    """The decoupled weight decay."""
    warmup: Fraction = 0.01
    """The fraction of the steps used for linear warm-up. It applies only to `cosine`, and
    `optimizer.warmup_steps` overrides it."""
    final_lr_share: Fraction = 0.1
    """The final learning rate, as a fraction of `optimizer.lr`."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """The learning-rate schedule after warm-up: cosine decay, or
    [`wsd`](training.md#continuing-a-run), which stays constant and then decays linearly."""
    warmup_steps: Whole | None = None
    """The number of warm-up steps. Null uses `optimizer.warmup` for `cosine`, and 100 for `wsd`,
    whose warm-up must not depend on the run's length."""
    decay: Fraction = 0.2
    """The final fraction of the steps, over which `wsd` decays the learning rate."""

    def find_class(self) -> "type[torch.optim.AdamW]":
        from torch.optim import AdamW

        return find_subclass("optimizer", self.target, {"adamw": AdamW}, AdamW)

    def learning_rate(self, step: int, steps: int, final_lr_share: float | None = None) -> float:
        """Return the rate of step `step` of `steps`, counted from 1."""
        final = self.final_lr_share if final_lr_share is None else final_lr_share
        warmup = self.warmup_steps
        if self.schedule == "wsd":
            rise = min(1, step / max(1, WSD_WARMUP_STEPS if warmup is None else warmup))
            left = min(1, (steps - step + 1) / (round(self.decay * steps) + 1))
            return self.lr * rise * (1 - (1 - final) * (1 - left))
        warmup = round(self.warmup * steps) if warmup is None else warmup
        if step <= warmup:
            return self.lr * step / warmup
        cosine = (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
        return self.lr * (final + (1 - final) * cosine)


class Devices(Section):
    accelerator: Annotated[str, FREE] = "auto"
    """Lightning's accelerator. `auto` is `cuda` if there is a GPU, and otherwise `cpu`."""
    devices: Annotated[int | str | list[int], FREE] = 1
    """The devices per node: a count, a list of indices, or `auto` for all."""
    num_nodes: Annotated[Count, FREE] = 1
    """The number of nodes."""
    strategy: Annotated[
        Literal["auto", "ddp", "fsdp", "ddp_find_unused_parameters_true"],
        FREE,
        Advice("Use trainer=ddp or trainer=fsdp."),
    ] = "auto"
    """The [distributed strategy](cluster.md#strategies). Set it with `trainer=ddp` or
    `trainer=fsdp`."""
    timeout_minutes: Annotated[Annotated[float, Field(gt=0, le=10**6)] | None, FREE] = None
    """How many minutes a process waits for the others before it fails. Null uses Lightning's 30."""

    @property
    def is_single(self) -> bool:
        return (self.devices, self.num_nodes) == (1, 1)


class Trainer(Devices):
    max_steps: Count
    """The number of optimizer steps."""
    precision: Annotated[
        Literal["auto", "32-true", "bf16-mixed", "64-true", "32", "bf16", "64"], AS_TEXT
    ] = "auto"
    """The training precision. `auto` uses `bf16-mixed` on a GPU that supports it, and otherwise
    `32-true`."""
    gradient_clip_val: NonNegative | None = 1.0
    """The norm to which the gradient is clipped. Null or 0 disables clipping."""
    gradient_norm_limit: Annotated[NonNegative | None, FREE] = 1e6
    """The run [stops](cluster.md#what-a-run-survives) if the gradient norm exceeds this limit for
    ten consecutive steps. Null disables the check."""
    log_every_n_steps: Annotated[Count, FREE] = 10
    """The number of optimizer steps between rows of `metrics.jsonl`."""
    val_check_interval: Annotated[Count, FREE] = 1000
    """The number of optimizer steps between validations."""
    enable_progress_bar: Annotated[Flag, FREE] = True
    """Show a progress bar."""
    deterministic: bool | Literal["warn"] | None = None
    """Lightning's switch for deterministic algorithms."""
    detect_anomaly: Annotated[Flag, FREE] = False
    """Lightning's switch for autograd's anomaly detection."""
    profiler: Annotated[str | None, FREE] = None
    """The name of one of Lightning's profilers."""


class Checkpoint(Section):
    every: Count = 500
    """The number of optimizer steps between checkpoints. Only the last two are kept."""
    keep_every: Count | None = None
    """Also save a permanent checkpoint at every multiple of this many steps. Null saves none."""


class Logger(Section):
    chosen_by = "name"

    name: Literal["local", "wandb"] = "local"
    """Where metrics are logged in addition to `metrics.jsonl`. Set it with `logger=`."""


class Wandb(Logger, when="wandb"):
    project: Location | None = "proteus-mone"
    """The wandb project."""
    entity: Location | None = None
    """The wandb user or team."""
    mode: Literal["auto", "online", "offline"] = "auto"
    """The wandb mode. `auto` follows wandb's own settings. Without an API key, the run logs
    offline."""


class TrainingConfig(Estimated):
    """The keys that the training loop reads. Each command adds the keys of its model."""

    trains = True

    out: Annotated[Location, FREE]
    """The [run folder](formats.md#a-run)."""
    seed: Seed = 0
    """The seed of the initialization and of the data order."""
    dry_run: Annotated[bool, FREE] = False
    """[Estimate memory and time](cluster.md#sizing-a-job) without training."""
    init_from: Location | None = None
    """A run, export or checkpoint whose weights
    [initialize this run](training.md#continuing-a-run)."""
    resume_from: Location | None = None
    """A checkpoint to branch from, with its weights, optimizer state, step and data position. A run
    folder means its newest checkpoint."""
    compile: Annotated[bool, FREE] = False
    """Compile each layer with `torch.compile`."""
    checkpointing: Annotated[bool | Literal["auto"], FREE] = Field(
        False, alias="activation_checkpointing"
    )
    """Recompute each layer in the backward pass to save memory. `auto` does so unless the
    activations [fit in GPU memory](cluster.md#fitting-the-memory)."""
    data: Data
    optimizer: Optimizer
    trainer: Trainer
    checkpoint: Annotated[Checkpoint, FREE]
    logger: Annotated[Logger, FREE]

    @property
    def activation_checkpointing(self) -> bool:
        """Whether to checkpoint activations without GPU sizing: `auto` counts as true."""
        return self.checkpointing is not False

    @property
    def is_on_one_device(self) -> bool:
        """A dry run starts no ranks, whatever the trainer that it estimates for."""
        return self.dry_run or self.trainer.is_single

    @property
    def has_auto_sizing(self) -> bool:
        return "auto" in (self.checkpointing, self.data.micro_batch_limit)

    @property
    def samples(self) -> int:
        """The number of sequences in the whole run."""
        return self.trainer.max_steps * self.data.batch_size

    @property
    def milestones(self) -> int:
        every = self.checkpoint.keep_every
        return self.trainer.max_steps // every if every else 0

    @model_validator(mode="after")
    def _has_one_parent(self) -> Self:
        if not self.trains and (self.init_from or self.resume_from):
            raise UserError(
                "This command trains nothing, so it takes no parent.",
                "Leave out init_from= and resume_from=.",
            )
        if self.init_from and self.resume_from:
            raise UserError(
                "A run has one parent.", "Give either init_from= or resume_from=, but not both."
            )
        return self

    @model_validator(mode="after")
    def _suits_muon(self) -> Self:
        if self.optimizer.name != "muon":
            return self
        if self.trainer.strategy == "fsdp":
            raise UserError(
                "Muon orthogonalizes whole matrices, and trainer=fsdp shards them.",
                "Use trainer=ddp, or optimizer.name=adamw.",
            )
        if self.optimizer.target != "adamw":
            raise UserError(
                f"Muon would bypass the updates of optimizer._target_={self.optimizer.target}.",
                "Use optimizer.name=adamw.",
            )
        return self

    @classmethod
    def instead_of(cls, key: str, values: Values) -> UserError | None:
        if key == "trainer.accumulate_grad_batches":
            fix = "Gradient accumulation is derived from data.batch_size and data.micro_batch_size."
            return UserError(f"There is no key {key}.", fix)
        if key == "data.path" and Data.kind_for(values.get("data", {})) is NiahFwe:
            return UserError(
                "This kind of data is generated, and takes no data.path.",
                "To hide its needles in your own text, give it as data.haystack=.",
            )
        if key == "data.path":
            fix = "Add data=local or data=fineweb."
            return UserError("This kind of data takes no data.path.", fix)
        return None


class BenchConfig(TrainingConfig):
    trains = False

    what: Annotated[Sequence[str], AS_LIST]
    """The operations to time. The choices depend on the command."""
    lengths: Several[Length] = Field([])
    """The sequence lengths to time, in tokens. Null uses `data.context`."""
    repeats: Annotated[Count, Limit(10**6)] = 3
    """The number of timing repeats. The fastest is reported."""
