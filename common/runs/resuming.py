"""Where a launch of `train` starts, and what may have changed since the run or its parent began.

`find_start` takes the first case that applies:

    the run has a checkpoint   it resumes from the newest intact one
    resume_from=PARENT         it branches off, with the parent's optimizer, step and data position
    init_from=PARENT           it starts at step 0, from the parent's weights
    otherwise                  it starts at step 0

A parent is only ever read. Keys that are marked `FREE` may differ when a run resumes, and a branch
may also change `BRANCH_KEYS`. `common.cli.inheritance` fills in the keys that a child leaves out.
"""

import math
import os
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from common.base.hashing import digest
from common.config.training import TrainingConfig
from common.config.values import Values
from common.data.rules import DATA_VERSION
from common.data.source import Sample
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.cards import origin_of
from common.runs.checkpoints import Checkpoints, read_checkpoint
from common.runs.folder import RunFolder, run_of_checkpoint
from common.runs.stored import flatten
from common.tasks.building import build_source

# The optimizer's other keys are part of its saved state.
BRANCH_KEYS = (
    "init_from",
    "resume_from",
    "trainer.max_steps",
    "trainer.precision",
    "trainer.gradient_clip_val",
    "optimizer.lr",
    "optimizer.schedule",
    "optimizer.warmup",
    "optimizer.warmup_steps",
    "optimizer.decay",
    "optimizer.final_lr_share",
)
PROBES = 16  # how many of the parent's samples a branch compares with its own
MOST_RAMP_STEPS = 100


@dataclass(frozen=True)
class Parent:
    """The run, export or checkpoint that `init_from` or `resume_from` names."""

    key: str  # which of the two
    path: Path

    @classmethod
    def of(cls, config: TrainingConfig) -> "Parent | None":
        if config.resume_from:
            return cls("resume_from", Path(config.resume_from).expanduser())
        return cls("init_from", Path(config.init_from).expanduser()) if config.init_from else None

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    @property
    def is_resumed(self) -> bool:
        return self.key == "resume_from"

    @property
    def run(self) -> RunFolder:
        """An export is a folder with no record."""
        return run_of_checkpoint(self.path, must_exist=False) or RunFolder(self.path)

    def require_fit(self, theirs: Values, ours: Values) -> None:
        """Refuse a parent that differs from this model in any of these named values."""
        changed = [
            f"{name}: {theirs.get(name)} there, {ours.get(name)} here"
            for name in {**ours, **theirs}
            if theirs.get(name) != ours.get(name)
        ]
        if changed:
            more = [f"and {len(changed) - 8} more"] if len(changed) > 8 else []
            raise UserError(
                "\n  ".join([f"{self} does not fit this model:", *changed[:8], *more]),
                "Give those keys the parent's values.",
            )

    def final_step(self) -> int | None:
        """Return the step of the weights that `init_from` takes. An export does not record it."""
        if run_of_checkpoint(self.path):
            return int(read_checkpoint(self.path)["global_step"])
        return self.run.training().trainer.max_steps if self.run.record() else None

    def describe(self, step: int | None) -> Values:
        """Return the child's record of its parent. `recipe` does not depend on the seed."""
        record = self.run.record()
        facts = {"key": self.key, "path": str(self.path), "id": record.get("id"), "step": step}
        facts["origin"] = origin_of(self.path)
        if not record:
            return facts
        keys = {
            key: value
            for key, value in flatten(self.run.config()).items()
            if not key.endswith(("seed", "init_from", "resume_from"))
        }
        return facts | {"recipe": digest([keys, step, (record.get("parent") or {}).get("recipe")])}


@dataclass(frozen=True)
class Ramp:
    """A branch's warm-up from its parent's learning rate, where the schedule would jump up."""

    ramp_from: int  # the parent's last step
    ramp_rate: float  # and its rate
    ramp_steps: int

    @classmethod
    def of(cls, run: RunFolder) -> "Ramp | None":
        return cls(**stored) if (stored := run.record().get("ramp")) else None

    def limit(self, scheduled: float, step: int) -> float:
        done = min(1, (step - self.ramp_from) / self.ramp_steps)
        return min(scheduled, done * scheduled + (1 - done) * self.ramp_rate)


@dataclass(frozen=True)
class Start:
    """Where a launch begins."""

    step: int = 0
    checkpoint: Path | None = None
    history: RunFolder | None = None  # the run whose metrics lead up to `step`
    parent: Parent | None = None  # only until the run has a checkpoint of its own
    ramp: Ramp | None = None

    @property
    def weights_from(self) -> Parent | None:
        """The parent whose weights the model is to take, if no checkpoint holds them."""
        return None if self.checkpoint else self.parent

    def describe(self) -> Values:
        """Return what this launch adds to run.json."""
        facts: Values = {"ramp": asdict(self.ramp)} if self.ramp else {}
        if self.parent:
            facts["parent"] = self.parent.describe(self.step or self.parent.final_step())
        return facts


def find_start(config: TrainingConfig, checkpoints: Checkpoints) -> Start:
    """Return where the run of `config`, which has these checkpoints, goes on."""
    run, parent = RunFolder(config.out), Parent.of(config)
    if step := checkpoints.newest():
        return Start(step, checkpoints.path(step), history=run, ramp=Ramp.of(run))
    if parent and parent.is_resumed:
        return _branch(parent, config, checkpoints.verify)
    return Start(parent=parent)


def data_version(config: TrainingConfig) -> int:
    """Return the rules that the data is read by: those of the training that a launch continues."""
    run, parent = RunFolder(config.out), Parent.of(config)
    if Checkpoints(run.checkpoints).steps():
        return run.data_version(DATA_VERSION)
    return parent.run.data_version(DATA_VERSION) if parent and parent.is_resumed else DATA_VERSION


def require_own_folder(config: TrainingConfig) -> None:
    """Refuse an `out` that holds anything but the run of `config`, or is part of its parent."""
    run = RunFolder(config.out)
    if parent := Parent.of(config):
        folder, theirs = run.path.resolve(), parent.run
        parts = (theirs.model.resolve(), theirs.checkpoints.resolve())
        if folder == theirs.path.resolve() or any(map(folder.is_relative_to, parts)):
            raise UserError(f"out={run.path} would change the parent.", "Choose a new out=.")
    ours = (run.config_file, run.metrics_file, run.model, run.checkpoints)
    if not (taken := [path.name for path in ours if os.path.lexists(path)]):
        return
    if not run.record():
        raise UserError(
            f"{run.path} is not a run, but holds {', '.join(taken)}.", "Choose another out=."
        )
    if changed := _changes(run, config).values():
        program = (config.yaml_file or "").rpartition("/")[0]
        resume = shlex.join([program, "train", "--config", str(run.config_file), f"out={run.path}"])
        raise UserError(
            "\n  ".join([f"{run.path} holds a run with another config:", *changed]),
            f"Choose another out=, or resume that run with its own config: {resume}",
        )


def require_same_data(run: RunFolder, fingerprint: str) -> None:
    """Refuse to continue `run`, or to branch from it, on other data than it began with."""
    if fingerprint != run.record().get("data_fingerprint"):
        raise UserError(
            f"The corpus or the tokenizer has changed since {run.path} began.",
            "Restore it, or start another out=. With init_from=, that keeps the weights.",
        )


def require_same_order(start: Start, config: TrainingConfig, tokenizer: Tokenizer) -> None:
    """Refuse a branch whose samples so far would not have been its parent's.

    A corpus that is read on demand grows with the run, so both lengths are planned and compared.
    """
    if not (start.parent and start.parent.is_resumed):
        return
    run, seen = start.parent.run, start.step * config.data.batch_size
    indices = np.linspace(0, seen - 1, PROBES).round().astype(int).tolist()
    plans: list[object] = []
    for samples in dict.fromkeys([run.training().samples, config.samples]):
        source = build_source(config.data, run.data_version(DATA_VERSION))
        fingerprint = source.prepare(tokenizer, samples)
        if not plans:
            require_same_data(run, fingerprint)
        plans.append([_as_lists(source.train_sample(config.seed, index)) for index in indices])
    if plans[0] != plans[-1]:
        raise UserError(
            f"With a different trainer.max_steps, the data of {run.path} comes in another order.",
            "Keep its number of steps, or take only the weights with init_from=.",
        )


def tokenizer_facts(tokenizer: Tokenizer) -> Values:
    """Return what `Parent.require_fit` compares: weights depend on what each token id means."""
    code = digest(sorted(tokenizer.backend.get_vocab().items()))[:8]
    return {"tokenizer": f"{tokenizer.vocab_size:,} tokens ({code})"}


def _changes(run: RunFolder, config: TrainingConfig) -> dict[str, str]:
    """Return by key a line for each way in which `config` would train differently from `run`."""
    run.require_trainable()
    stored = run.config()
    with suppress(UserError):  # another program's run does not parse, and differs in any case
        stored = type(config).parse(stored).to_dict()
    theirs, ours = flatten(stored), flatten(config.to_dict())
    return {
        key: f"{key}: {theirs.get(key)} there, {ours.get(key)} here"
        for key in sorted(theirs.keys() | ours.keys())
        if _comparable(key, theirs.get(key)) != _comparable(key, ours.get(key))
    }


def _comparable(key: str, value: object) -> object:
    """Two spellings of one path are the same value."""
    if key.endswith("paths") and isinstance(value, list):
        return [_comparable("path", item) for item in value]
    if key.endswith(("path", "paths", "_from")) and isinstance(value, str):
        return Path(value).expanduser().resolve()
    return value


def _branch(parent: Parent, config: TrainingConfig, verify: bool) -> Start:
    run, checkpoint = parent.run, parent.path
    is_checkpoint = run_of_checkpoint(checkpoint) is not None
    if not run.record():
        raise UserError(
            f"{parent} is neither a run nor one of its checkpoints.",
            "Give a run, or a file in its checkpoints/. For an export, give it as init_from=.",
        )
    changed = [line for key, line in _changes(run, config).items() if key not in BRANCH_KEYS]
    if changed:
        raise UserError(
            "\n  ".join([f"{parent} was trained with another config:", *changed]),
            "Give those keys the parent's values, or take only its weights with init_from=.",
        )
    if is_checkpoint:
        step = read_checkpoint(checkpoint, verify)["global_step"]
    else:
        checkpoints = Checkpoints(run.checkpoints, verify)
        if not (step := checkpoints.newest()):
            raise UserError(f"{parent} has no checkpoint.", "Take its weights with init_from=.")
        checkpoint = checkpoints.path(step)
    if step >= config.trainer.max_steps:
        raise UserError(
            f"{parent} is at step {step}, and trainer.max_steps={config.trainer.max_steps}.",
            "Raise trainer.max_steps, which counts the parent's steps too.",
        )
    return Start(step, checkpoint, history=run, parent=parent, ramp=_ramp(run, config, step))


def _ramp(parent: RunFolder, config: TrainingConfig, step: int) -> Ramp | None:
    """Return the warm-up of a branch at `step`: a new one if its schedule is above the parent's."""
    theirs, their_ramp = parent.training(), Ramp.of(parent)
    their_rate = theirs.optimizer.learning_rate(step, theirs.trainer.max_steps)
    if config.optimizer.learning_rate(step, config.trainer.max_steps) <= their_rate:
        return their_ramp
    return Ramp(
        ramp_from=step,
        ramp_rate=their_ramp.limit(their_rate, step) if their_ramp else their_rate,
        ramp_steps=min(MOST_RAMP_STEPS, math.ceil((config.trainer.max_steps - step) / 4)),
    )


def _as_lists(sample: Sample) -> list[object]:
    return [None if part is None else np.asarray(part).tolist() for part in sample]
