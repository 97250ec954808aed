"""Where metrics go besides `metrics.jsonl`."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from lightning.pytorch.loggers import Logger, WandbLogger

from common.config import training
from common.config.training import Wandb
from common.config.values import Values
from common.errors import first_line
from common.runs.folder import RunFolder

if TYPE_CHECKING:
    from wandb import Run

OFFLINE = "logging offline. Upload later with `wandb sync`."
FLUSH_SECONDS = 1  # a killed launch's offline file lacks the rows since its last flush


def build_loggers(keys: training.Logger, config: Values, run: RunFolder) -> list[Logger]:
    """Return the loggers of rank 0. A resumed run keeps its wandb id.

    Where wandb cannot start, it logs offline or not at all, and training continues.
    """
    if not isinstance(keys, Wandb):
        return []
    start = partial(_started, keys, config, run)
    try:
        return [start(_mode(keys.mode))]
    except Exception as error:  # wandb's own, and those of its settings and its service
        _tell(f"wandb cannot start: {first_line(error)}.")
    try:
        logger = start("offline")
    except Exception:
        _tell("The metrics go only to metrics.jsonl.")
        return []
    _tell(f"It is {OFFLINE}")
    return [logger]


def close_loggers(loggers: list[Logger], status: str) -> None:
    """End the launch, given the run's status. wandb shows an interrupted run as pre-empted."""
    for logger in loggers:
        if isinstance(logger, _Wandb):
            try:
                logger.finish(status)
            except Exception as error:
                _tell(f"wandb cannot finish its run: {first_line(error)}.")


class _Wandb(WandbLogger):
    """Stops logging at its first failure, which must not end the training."""

    has_failed = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        try:
            if not self.has_failed:
                super().log_metrics(metrics, step)
        except Exception as error:
            self.has_failed = True
            _tell(f"wandb failed: {first_line(error)}. The metrics go only to metrics.jsonl.")

    def finish(self, status: str) -> None:
        import wandb

        try:
            _finish(self.experiment, status)
        except Exception:
            if status != "interrupted":
                raise
            # SLURM sends its SIGTERM to every process, and that ends wandb's service.
            with suppress(Exception):
                wandb.teardown()
            _finish(wandb.init(**self._wandb_init), status)


def _finish(run: "Run", status: str) -> None:
    if status == "interrupted":
        run.mark_preempting()
    run.finish(exit_code=int(status != "done"))


def _started(keys: Wandb, config: Values, run: RunFolder, mode: str) -> WandbLogger:
    logger = _Wandb(
        name=str(run.path),
        save_dir=run.path,
        id=run.record()["id"],
        project=keys.project,
        entity=keys.entity,
        config=config,
        mode=mode,
        resume="allow" if mode == "online" else None,
        settings={"x_transaction_log_flush_interval": FLUSH_SECONDS},
    )
    _ = logger.experiment  # calls `wandb.init`
    return logger


def _mode(wanted: str) -> str:
    """Find the mode, the host and the key as `wandb.init` does, with no prompt and no request."""
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.wbauth import authenticate_session

    own = wandb_setup.singleton().settings
    mode = own.mode if wanted == "auto" else wanted
    if mode in ("offline", "dryrun", "disabled"):
        return mode
    if authenticate_session(host=own.base_url, source="proteus-mone", prompt=False):
        return mode
    _tell(f"No wandb key: {OFFLINE}")  # wandb would ask for one, and hang
    return "offline"


def _tell(message: str) -> None:
    print(message, file=sys.stderr)
