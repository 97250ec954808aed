"""The `trainer` keys, as a Lightning `Trainer`."""

import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy, Strategy

from common.base.atomic import written_aside
from common.base.launch import cluster_plugins, from_first_rank, require_launched, set_timeout
from common.config.training import Trainer
from common.errors import UserError, first_line
from common.runs.checkpoints import map_checkpoint
from common.train.hardware import choose_accelerator, choose_precision


def build_trainer(settings: Trainer, callbacks: Sequence[L.Callback] = ()) -> L.Trainer:
    """Return a trainer that knows its ranks. It starts no process until `fit`.

    The loop itself counts the steps, clips, logs and validates.
    """
    _quieten_lightning()
    accelerator = choose_accelerator(settings.accelerator)
    strategy: str | Strategy = settings.strategy
    if strategy == "fsdp":
        from common.train.sharding import ShardedStrategy

        strategy = ShardedStrategy()
    try:
        trainer = L.Trainer(
            accelerator=accelerator,
            precision=choose_precision(settings.precision, accelerator),
            devices=settings.devices,
            num_nodes=settings.num_nodes,
            deterministic=settings.deterministic,
            detect_anomaly=settings.detect_anomaly,
            profiler=settings.profiler,
            strategy=strategy,
            callbacks=list(callbacks),
            plugins=[_CheckpointIO(), *cluster_plugins()],
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(
            f"Lightning rejects these trainer settings: {first_line(error)}.",
            "Check trainer.accelerator, trainer.devices and trainer.strategy.",
        ) from None
    if isinstance(trainer.strategy, ParallelStrategy):
        set_timeout(trainer.strategy, settings.timeout_minutes)
    return trainer


def require_ranks(trainer: L.Trainer) -> None:
    distributed = isinstance(trainer.strategy, ParallelStrategy)
    require_launched(trainer.num_devices * trainer.num_nodes, trainer.num_nodes, distributed)


class _CheckpointIO(TorchCheckpointIO):
    """Replaces Lightning's reader, which copies the whole file into each rank's memory, and its
    writer, which uses the system's temporary folder although that may be on another disk."""

    def load_checkpoint(
        self, path: str | os.PathLike[str], *_: object, **__: object
    ) -> dict[str, Any]:
        verified = from_first_rank(Path(path))
        # The moments get a mapping of their own, so that the weights' ends when they are loaded.
        moments = map_checkpoint(verified)["optimizer_states"]
        return map_checkpoint(verified) | {"optimizer_states": moments}

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: str | os.PathLike[str],
        storage_options: object = None,
    ) -> None:
        with written_aside(Path(path)) as aside, aside.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # A full disk also keeps torch from closing its archive, which hides the cause.
                cause = error.__context__
                raise (cause if isinstance(cause, OSError) else error) from None


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # a frozen backbone
    warnings.filterwarnings("ignore", "The `srun` command is available")  # one task needs none
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
