"""Handing jobs to one of Hydra's launchers, such as submitit's for SLURM."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf.errors import OmegaConfBaseException

from common.cache import cache_folder
from common.cli.config import CONFIGS
from common.cli.worker import Outcome, run_in_worker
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
            returned = launcher.launch([[f"job={i}"] for i in range(len(commands))], 0)
        except RuntimeError as error:  # submitit's, for a missing SLURM or a job that it lost
            raise RunFailedError(f"The launcher failed: {first_line(error)}.") from None
    return [Outcome(*job.return_value) for job in returned]


def _run(commands: list[list[str]], config: Any) -> tuple[int, str]:
    status, error = run_in_worker(commands[config.job])
    return status, error
