"""Handing jobs to one of Hydra's launchers, such as submitit's for SLURM."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf.errors import OmegaConfBaseException

from common.base.atomic import writing
from common.base.files import cache_folder
from common.cli.worker import STOPPED, Outcome, run_in_worker
from common.config.catalog import CONFIGS
from common.errors import RunFailedError, UserError, first_line


def launch(commands: list[list[str]], overrides: list[str], logs: Path) -> list[Outcome]:
    """Queue the commands at once, and wait for them.

    The launcher sees only each job's number, so that paths and text stay out of Hydra's grammar.
    """
    from hydra._internal.callbacks import Callbacks

    if "$" in str(logs.absolute()) or "%" in str(logs.absolute()):  # Hydra and SLURM expand these
        logs = cache_folder() / "launcher"
    print(f"The launcher's logs are in {logs}", file=sys.stderr)
    sweep = {"dir": str(logs.absolute()), "subdir": "${hydra.job.num}"}
    settings = {"sweep": sweep, "output_subdir": None, "job": {"name": "proteus-mone"}}
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    ConfigStore.instance().store("launch", {"job": 0, "hydra": settings})
    setup_globals()
    with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        try:
            config = loader.load_configuration("launch", [*quiet, *overrides], RunMode.MULTIRUN)
            HydraConfig.instance().set_config(config)
            launcher = Plugins.instance().instantiate_launcher(
                hydra_context=HydraContext(loader, Callbacks(config)),
                task_function=partial(_run, commands),
                config=config,
            )
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(
                f"The launcher cannot be set up: {first_line(error)}.",
                "Check its keys. submitit's launchers come with the extra proteus-mone[slurm].",
            ) from None
        try:
            with writing(logs), _waiting_for_every_job():
                returned = launcher.launch([[f"job={i}"] for i in range(len(commands))], 0)
        except RuntimeError as error:  # submitit's, for a missing SLURM or a refused submission
            raise RunFailedError(f"The launcher failed: {first_line(error)}.") from None
    return [_outcome(job, logs) for job in returned]


def _outcome(job: JobReturn, logs: Path) -> Outcome:
    try:
        return Outcome(*job.return_value)
    except Exception as error:  # what ended the job is raised again here
        if "timed-out" in first_line(error):
            return Outcome(STOPPED, "It reached its time limit. Run the same command to resume.")
        return Outcome(1, f"The launcher ended or lost it: {first_line(error)}. See {logs}.")


@dataclass(frozen=True)
class _Awaited:
    """A submitit job that returns its failure instead of raising it."""

    job: Any

    def results(self) -> list[JobReturn]:
        try:
            return list(self.job.results())
        except RuntimeError as error:
            return [JobReturn(status=JobStatus.FAILED, _return_value=error)]


@contextmanager
def _waiting_for_every_job() -> Iterator[None]:
    """Hydra's plugin gives up on all jobs at the first one that is killed or loses its node."""
    try:
        from submitit import AutoExecutor
    except ImportError:  # another launcher is in use
        yield
        return
    submit = AutoExecutor.map_array

    def map_array(*arguments: Any) -> list[_Awaited]:
        return [_Awaited(job) for job in submit(*arguments)]

    with patch.object(AutoExecutor, "map_array", map_array):
        yield


def _run(commands: list[list[str]], config: Any) -> tuple[int, str]:
    status, error = run_in_worker(commands[config.job])
    return status, error
