"""`pilot`: check that a training or a target can run here, and measure what it will cost.

Under srun or torchrun every rank runs this. All of them must start the same trainings, so no
decision here depends on a clock.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import lightning as L
from lightning.fabric.utilities import rank_zero_only

from common.base.atomic import write_text
from common.base.hashing import digest
from common.base.terminal import quantity
from common.cli.jobs import Job, Launcher
from common.config.data import Corpus
from common.config.training import TrainingConfig
from common.config.values import Values
from common.config.verbs import UNTIMED_STEPS, Piloted, ReproduceConfig
from common.errors import RunFailedError, RunStoppedError, UserError
from common.reproduce.checks import Checks
from common.reproduce.costs import Costs, trainings_of
from common.reproduce.dry_run import describe_hours
from common.reproduce.plan import Paper
from common.reproduce.prepare import stoppable
from common.reproduce.request import Reproduction, require_no_launcher, training_job
from common.runs.folder import RunFolder
from common.runs.stored import config_text
from common.train.hardware import name_of
from common.train.rates import Rate, find_rate, shape_digest, store_rate
from common.train.trainer import build_trainer

KEPT = "The speeds that were measured so far are kept."
LAUNCH = ("SLURM_JOB_ID", "SLURM_STEP_ID", "MASTER_ADDR", "MASTER_PORT")


def run_pilot(
    paper: Paper, config: Piloted, arguments: Sequence[str], launcher: Launcher
) -> list[Path]:
    require_no_launcher("pilot", launcher)
    config = config.replace(gpu=None, mfu=None)  # it is about this machine

    def planned() -> tuple[list[Job], Reproduction | None]:
        if isinstance(config, TrainingConfig):
            return [training_job(config, arguments, launcher)], None
        assert isinstance(config, ReproduceConfig)
        request = Reproduction(paper, config, arguments, launcher)
        return request.jobs(), request

    jobs, request = planned()
    costs = request.costs if request else Costs(paper, launcher, config)
    shapes = _one_per_shape(jobs, launcher)
    names = sorted(shapes, key=lambda name: find_rate(shapes[name], config) is not None)
    piloted = {name: shapes[name] for name in names[: config.trainings]}
    _run_checks(Checks(jobs, costs, list(piloted.values()), config.steps))
    if config.dry_run:
        return []
    is_first_rank = [_measure(*each, config.steps, launcher) for each in piloted.items()]
    if not (piloted and all(is_first_rank)):
        return []
    if request and request.choice:  # the new speeds may change what fits
        jobs, request = planned()
        assert request is not None
        request.print_choice()
    print("\n".join(describe_hours(jobs, costs)))
    left = [each for each in _one_per_shape(jobs, launcher).values() if not find_rate(each, config)]
    if left:
        print(f"Run the same command again to measure {quantity(len(left), 'more training')}.")
    return []


def _one_per_shape(jobs: list[Job], launcher: Launcher) -> dict[str, TrainingConfig]:
    """Trainings that differ only in their seed, learning rate or length share one speed."""
    first: dict[str, tuple[str, TrainingConfig]] = {}
    for name, config in trainings_of(jobs, launcher).items():
        first.setdefault(shape_digest(config), (name, config))
    return dict(first.values())


def _run_checks(checks: Checks) -> None:
    """Run them all, so that one pilot shows every fault."""
    faults = []
    for topic, check in checks:
        try:
            rank_zero_only(print)(f"ok      {topic:<9} {check()}", flush=True)
        except UserError as error:
            print(f"FAILED  {topic:<9} {str(error).splitlines()[0]}", flush=True)
            faults.append(str(error))
    if faults:
        count = quantity(len(faults), "check")
        raise UserError(f"{count} failed, so no step was taken.", "\n".join(dict.fromkeys(faults)))


def _measure(name: str, config: TrainingConfig, steps: int, launcher: Launcher) -> bool:
    """Train for `steps` steps, and store the speed. Return whether this is the first rank."""
    trainer = build_trainer(config.trainer)
    with stoppable(KEPT), _scratch(name, config, trainer) as run:
        _train(name, _shortened(config, steps) | {"out": str(run.path)}, launcher)
        if not trainer.is_global_zero:
            return False
        rows = run.metrics()
    timed = [
        (row["tokens"] - before["tokens"], row["tokens_per_second"])
        for before, row in pairwise(rows[UNTIMED_STEPS - 1 :])
    ]
    device = trainer.strategy.root_device
    rate = Rate(
        device=name_of(device),
        is_gpu=device.type != "cpu",
        per_node=trainer.num_devices,
        nodes=trainer.num_nodes,
        step_seconds=fmean(tokens / speed for tokens, speed in timed),
        measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    store_rate(config, rate)
    speed = fmean(tokens for tokens, _ in timed) / rate.step_seconds
    facts = [f"{rate.step_seconds:.3g} s per step", f"{speed:,.0f} tokens/s"]
    if mfu := rows[-1].get("mfu"):
        facts.append(f"MFU {mfu * speed / rows[-1]['tokens_per_second']:.0%}")
    facts.append(f"loss {rows[0]['train/loss']:.3f} to {rows[-1]['train/loss']:.3f}")
    print(f"ok      {'steps':<9} {name}: {', '.join(facts)}", flush=True)
    return True


@contextmanager
def _scratch(name: str, config: TrainingConfig, trainer: L.Trainer) -> Iterator[RunFolder]:
    """Yield a folder on the runs' own disk, which the ranks of this launch alone agree on."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    is_shared = trainer.num_nodes > 1 or (cluster and cluster.creates_processes_externally)
    launch = [os.environ.get(variable) for variable in LAUNCH] if is_shared else uuid.uuid4().hex
    beside = next(path for path in RunFolder(config.out).path.absolute().parents if path.is_dir())
    folder = beside / f"pilot-{digest([name, launch])[:12]}"

    def remove() -> None:
        if trainer.is_global_zero and folder.exists():
            shutil.rmtree(folder)

    remove()  # what a killed pilot left would be resumed
    try:
        yield RunFolder(folder)
    finally:
        remove()


def _train(name: str, keys: Values, launcher: Launcher) -> None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_text(saved := Path(folder, "config.yaml"), config_text(keys))
            launcher = replace(launcher, saved=str(saved))
            launcher.run([Job(name, "train", ())], out=None, inline=True)
    except RunStoppedError:
        raise RunStoppedError(f"Stopped. {KEPT}") from None
    except RunFailedError as error:
        raise RunFailedError(
            f"{error}\nIf the memory ran out, lower data.micro_batch_size, or set "
            "activation_checkpointing=true or trainer=fsdp."
        ) from None


def _shortened(config: TrainingConfig, steps: int) -> Values:
    """Return the keys of a training that takes typical steps of `config`, and logs each."""
    keys = config.to_dict()
    optimizer, whole = config.optimizer, config.trainer.max_steps
    if optimizer.schedule == "cosine" and optimizer.warmup_steps is None:
        keys["optimizer"]["warmup_steps"] = round(optimizer.warmup * whole)
    keys["trainer"] |= {"max_steps": steps, "log_every_n_steps": 1, "val_check_interval": steps}
    if isinstance(config.data, Corpus):  # its validation set may need a billion tokens read
        keys["data"]["validation_samples"] = 1
    for part in (keys["data"], *(keys["data"].get("sources") or {}).values()):
        if "easy_samples" in part:  # a curriculum's first samples are shorter than the rest
            part["easy_samples"] = 0
    return keys | {"resume_from": None, "checkpoint": {"every": steps}, "logger": {"name": "local"}}
