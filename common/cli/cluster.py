"""Handing jobs to SLURM through submitit, with the keys of Hydra's submitit launcher."""

import signal
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from common.base.atomic import writing
from common.base.cache import cache_folder
from common.cli import slurm
from common.cli.worker import STOPPED, Outcome, run_in_worker
from common.config.catalog import COMMON
from common.config.values import Values
from common.errors import RunFailedError, UserError, first_line
from common.runs.job_list import JobList

try:
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf
except ImportError:
    raise UserError(
        "A launcher needs submitit.", "Install the extra proteus-mone[slurm]."
    ) from None


class _Worker(submitit.helpers.Checkpointable):
    """submitit queues a `Checkpointable` again when it is warned of its time limit."""

    def __init__(self, out: Path | None) -> None:
        self.listed = None if out is None else JobList(out.absolute())

    def __call__(self, name: str, command: list[str]) -> Outcome:
        job = submitit.JobEnvironment()
        if job.global_rank > 0:
            return run_in_worker(command)
        with self.listed.running(name) if self.listed else nullcontext():
            outcome = run_in_worker(command)
        if outcome.status != STOPPED:
            if self.listed:
                self.listed.end(name, outcome.cause if outcome.status else None)
        elif signal.SIGUSR2 in outcome.signals:
            signal.raise_signal(signal.SIGUSR2)  # submitit's handler may act now that it has saved
        elif job.cluster == "slurm":
            slurm.requeue_unless_ended(job.job_id)  # as in the grace time of a pre-emption
        return outcome


def launch(
    commands: dict[str, list[str]], overrides: list[str], out: Path | None
) -> Iterator[tuple[str, Outcome]]:
    """Queue the commands, given by their jobs' names, at once. Yield each outcome as it comes."""
    logs = (out or Path("runs")) / ".launcher"
    if "$" in str(logs.absolute()) or "%" in str(logs.absolute()):  # Hydra and SLURM expand these
        logs = cache_folder() / "launcher"
    cluster, keys = launcher_keys(overrides, logs)
    print(f"The launcher's logs are in {logs}", file=sys.stderr)
    try:
        with writing(logs):
            executor = _executor(cluster, keys)
            jobs = executor.map_array(_Worker(out), list(commands), list(commands.values()))
    except (RuntimeError, NameError, ValueError) as error:  # no SLURM, a wrong key or a refusal
        raise RunFailedError(f"The launcher failed: {first_line(error)}.") from None
    by_id = {job.job_id: (name, job) for name, job in zip(commands, jobs, strict=True)}
    if cluster == "slurm":
        ended = slurm.as_ended(list(by_id))
    else:
        ended = (job.job_id for job in submitit.helpers.as_completed(jobs, poll_frequency=1))
    for job_id in ended:
        name, job = by_id[job_id]
        yield name, _outcome(job.task(0), logs)


def launcher_keys(overrides: list[str], logs: Path) -> tuple[str, Values]:
    """Return submitit's name for the chosen cluster, and the `hydra.launcher` keys."""
    settings = {"sweep": {"dir": str(logs.absolute())}, "job": {"name": "proteus-mone"}}
    ConfigStore.instance().store("launch", {"hydra": settings})
    fix = "Use hydra/launcher=submitit_slurm or submitit_local, and check its keys."
    try:
        with hydra.initialize_config_dir(str(COMMON), version_base="1.3"):
            config = hydra.compose("launch", overrides, return_hydra_config=True).hydra
        keys = cast(Values, OmegaConf.to_container(config.launcher, resolve=True))
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(f"The launcher cannot be set up: {first_line(error)}.", fix) from None
    name = config.runtime.choices["hydra/launcher"]
    if not name.startswith("submitit_"):
        raise UserError(f"hydra/launcher={name} is not supported.", fix)
    del keys["_target_"]
    return name.removeprefix("submitit_"), keys


def _executor(cluster: str, keys: Values) -> submitit.AutoExecutor:
    """submitit wants the cluster's name before each key that not every cluster has."""
    shared = {field.name for field in fields(BaseQueueConf)}
    named = {key if key in shared else f"{cluster}_{key}": value for key, value in keys.items()}
    folder = named.pop("submitit_folder")
    requeues = {key: named.pop(key) for key in named.keys() & {f"{cluster}_max_num_timeout"}}
    executor = submitit.AutoExecutor(folder, cluster, **requeues)
    executor.update_parameters(**named)
    return executor


def _outcome(job: submitit.Job[Outcome], logs: Path) -> Outcome:
    """Return how a job that has ended went, from its first task."""
    if not job.paths.result_pickle.exists():
        return Outcome(1, f"It was killed, or the scheduler lost it. See {job.paths.stderr}.")
    try:
        return job.result()
    except RuntimeError as error:
        if "timed-out" in str(error):
            return Outcome(STOPPED, "It reached its time limit. Run the same command to resume.")
        return Outcome(1, f"The launcher ended it: {first_line(error)}. See {logs}.")
