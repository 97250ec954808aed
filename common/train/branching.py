"""`resume_from`: where a branch starts, and the check that its data continues from there."""

import math
from pathlib import Path

import numpy as np

from common.config.training import Optimizer, TrainingConfig
from common.config.values import Values
from common.data.shards import DATA_VERSION
from common.data.source import Sample
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.checkpoints import Checkpoints, read_checkpoint
from common.runs.folder import run_of_checkpoint
from common.runs.resuming import Parent
from common.tasks.source import build_source

PROBES = 16  # of the samples that the parent has trained on
MOST_RAMP_STEPS = 100


class BranchOptimizer(Optimizer):
    """An optimizer whose rate rises linearly from the parent's, where the schedule would jump."""

    ramp_from: int  # the parent's last step
    ramp_rate: float  # and its rate
    ramp_steps: int

    def learning_rate(self, step: int, steps: int) -> float:
        scheduled = super().learning_rate(step, steps)
        done = min(1, (step - self.ramp_from) / self.ramp_steps)
        return min(scheduled, done * scheduled + (1 - done) * self.ramp_rate)


def with_ramp(optimizer: Optimizer, ramp: Values | None) -> Optimizer:
    return BranchOptimizer.view(optimizer.given() | ramp) if ramp else optimizer


def ramp_of_branch(parent: Parent, config: TrainingConfig, step: int) -> Values | None:
    """Return the warm-up of a branch at `step`, if its schedule lies above the parent's there."""
    theirs, steps = parent.run.training(), config.trainer.max_steps
    at_the_branch = step, theirs.trainer.max_steps
    their_ramp = parent.run.record().get("ramp")
    if config.optimizer.learning_rate(step, steps) <= theirs.optimizer.learning_rate(
        *at_the_branch
    ):
        return their_ramp
    return {
        "ramp_from": step,
        "ramp_rate": with_ramp(theirs.optimizer, their_ramp).learning_rate(*at_the_branch),
        "ramp_steps": min(MOST_RAMP_STEPS, math.ceil((steps - step) / 4)),
    }


def start_of_branch(parent: Parent, config: TrainingConfig) -> tuple[Path, int]:
    """Return the checkpoint, and its step."""
    path, checkpoints = parent.path, Checkpoints(parent.run.checkpoints)
    is_checkpoint = run_of_checkpoint(path) is not None
    parent.require_branch(config)
    if not is_checkpoint:
        if not (newest := checkpoints.newest()):
            raise UserError(f"{parent} has no checkpoint.", "Take its weights with init_from=.")
        path = checkpoints.path(newest)
    if (step := read_checkpoint(path)["global_step"]) >= config.trainer.max_steps:
        raise UserError(
            f"{parent} is at step {step}, and trainer.max_steps={config.trainer.max_steps}.",
            "Raise trainer.max_steps, which counts the parent's steps too.",
        )
    return path, step


def parents_step(parent: Parent) -> int | None:
    """Return the step of the weights that `init_from` takes. An export does not record it."""
    if run_of_checkpoint(parent.path):
        return int(read_checkpoint(parent.path)["global_step"])
    return parent.run.training().trainer.max_steps if parent.run.record() else None


def require_same_data(
    parent: Parent, config: TrainingConfig, tokenizer: Tokenizer, step: int
) -> None:
    """A corpus that is read on demand grows with the run, so both plans are compared."""
    run = parent.run
    plans: list[object] = []
    indices = np.linspace(0, step * config.data.batch_size - 1, PROBES).round().astype(int).tolist()
    for samples in dict.fromkeys([run.training().samples, config.samples]):
        source = build_source(config.data.source_keys())
        source.use_version(run.data_version(DATA_VERSION))
        fingerprint = source.prepare(tokenizer, samples)
        if not plans and fingerprint != run.record().get("data_fingerprint"):
            raise UserError(
                f"The corpus or the tokenizer has changed since {run.path} began.",
                "Restore it, or take only the weights with init_from=.",
            )
        plans.append([_values(source.train_sample(config.seed, index)) for index in indices])
    if plans[0] != plans[-1]:
        raise UserError(
            f"With a different trainer.max_steps, the data of {run.path} comes in another order.",
            "Keep its number of steps, or take only the weights with init_from=.",
        )


def _values(sample: Sample) -> list[object]:
    return [None if part is None else np.asarray(part).tolist() for part in sample]
