"""Where metrics go besides `metrics.jsonl`."""

import os
import sys
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from common.errors import UserError
from common.run_folder import RunFolder

MODES = ("auto", "online", "offline")


def require_logger(settings: dict[str, Any]) -> None:
    if settings["name"] not in ("local", "wandb"):
        raise UserError(f"There is no logger named {settings['name']}.", "Use local or wandb.")
    if settings.get("mode", "auto") not in MODES:
        raise UserError(f"logger.mode={settings['mode']} is not one of {', '.join(MODES)}.")


def build_loggers(config: dict[str, Any], run: RunFolder) -> list[Logger]:
    """Return the loggers of rank 0. A resumed run goes on under the same wandb id."""
    settings = config["logger"]
    if settings["name"] == "local":
        return []
    mode = (
        os.environ.get("WANDB_MODE", "online") if settings["mode"] == "auto" else settings["mode"]
    )
    if mode == "online" and not _has_wandb_key():
        # wandb would ask for one, and wait for ever.
        print("No wandb key: logging offline. Upload later with `wandb sync`.", file=sys.stderr)
        mode = "offline"
    return [
        WandbLogger(
            name=str(run.path),
            save_dir=run.path,
            id=run.record()["id"],
            project=settings["project"],
            entity=settings["entity"],
            config=config,
            mode=mode,
            resume="allow" if mode == "online" else None,
        )
    ]


def close_loggers(loggers: list[Logger], succeeded: bool) -> None:
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            logger.experiment.finish(exit_code=int(not succeeded))


def _has_wandb_key() -> bool:
    from requests.utils import get_netrc_auth

    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    variables = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
    return any(map(os.environ.get, variables)) or get_netrc_auth(host) is not None
