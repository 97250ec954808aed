"""Where metrics go besides `metrics.jsonl`."""

import sys
from collections.abc import Mapping
from functools import partial

from lightning.pytorch.loggers import Logger, WandbLogger

from common.config import training
from common.config.training import Wandb
from common.config.values import Values
from common.errors import first_line
from common.runs.folder import RunFolder

OFFLINE = "logging offline. Upload later with `wandb sync`."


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


def close_loggers(loggers: list[Logger], succeeded: bool) -> None:
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            try:
                logger.experiment.finish(exit_code=int(not succeeded))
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
