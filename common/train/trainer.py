"""The `trainer` keys, as a Lightning `Trainer`."""

import logging
import warnings

import lightning as L
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.strategies import ParallelStrategy, Strategy

from common.base.launch import cluster_plugins, require_launched, set_timeout
from common.config.training import Trainer
from common.config.values import Values
from common.errors import UserError, first_line
from common.train.checkpoints import AtomicCheckpointIO
from common.train.hardware import choose_accelerator, choose_precision


def build_trainer(settings: Trainer | Values, callback: L.Callback) -> L.Trainer:
    """Return a trainer that knows its ranks. It starts no process until `fit`.

    The loop itself counts the steps, clips, logs and validates.
    """
    settings = Trainer.parse(settings, "trainer.")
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
            callbacks=[callback],
            plugins=[AtomicCheckpointIO(), *cluster_plugins()],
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
    set_timeout(trainer.strategy, settings.timeout_minutes)
    return trainer


def require_ranks(trainer: L.Trainer) -> None:
    distributed = isinstance(trainer.strategy, ParallelStrategy)
    require_launched(trainer.num_devices * trainer.num_nodes, trainer.num_nodes, distributed)


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # a frozen backbone
    warnings.filterwarnings("ignore", "The `srun` command is available")  # one task needs none
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
