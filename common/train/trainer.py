"""The `trainer` keys, as a Lightning `Trainer`."""

import logging
import warnings
from typing import Any

import lightning as L
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.strategies import ParallelStrategy

from common.errors import UserError, first_line, require_number
from common.launch import cluster_plugins, require_launched
from common.train.checkpoints import AtomicCheckpointIO
from common.train.hardware import choose_accelerator, choose_precision

# The loop handles these itself, in optimizer steps.
OURS = (
    "max_steps",
    "gradient_clip_val",
    "gradient_norm_limit",
    "log_every_n_steps",
    "val_check_interval",
    "enable_progress_bar",
)
PASSED_ON = ("devices", "num_nodes", "strategy", "deterministic", "detect_anomaly", "profiler")
STRATEGIES = ("auto", "ddp", "fsdp", "ddp_find_unused_parameters_true")
PRECISIONS = ("auto", "32-true", "bf16-mixed", "64-true", "32", "bf16", "64")


def build_trainer(settings: dict[str, Any], callback: L.Callback) -> L.Trainer:
    """Return a trainer that knows its ranks. It starts no process until `fit`."""
    known = (*OURS, *PASSED_ON, "accelerator", "precision")
    if unknown := settings.keys() - known:
        raise UserError(
            f"trainer.{min(unknown)} is not supported.",
            f"The trainer's keys are {', '.join(known)}. Accumulation follows from "
            "data.batch_size and data.micro_batch_size.",
        )
    require_number("trainer.max_steps", settings["max_steps"], whole=True, at_least=1)
    for key in ("gradient_clip_val", "gradient_norm_limit"):
        if settings.get(key) is not None:
            require_number(f"trainer.{key}", settings[key], at_least=0)
    if str(settings["precision"]) not in PRECISIONS:
        raise UserError(
            f"trainer.precision={settings['precision']} is not supported.",
            f"Use one of {', '.join(PRECISIONS[:4])}.",
        )
    if settings["strategy"] not in STRATEGIES:
        raise UserError(
            f"trainer.strategy={settings['strategy']} is not supported.",
            "Use trainer=ddp or trainer=fsdp.",
        )
    _quieten_lightning()
    accelerator = choose_accelerator(settings["accelerator"])
    passed_on = {key: settings[key] for key in PASSED_ON if key in settings}
    if settings["strategy"] == "fsdp":
        from common.train.sharding import ShardedStrategy

        passed_on["strategy"] = ShardedStrategy()
    try:
        return L.Trainer(
            accelerator=accelerator,
            precision=choose_precision(settings["precision"], accelerator),
            callbacks=[callback],
            plugins=[AtomicCheckpointIO(), *cluster_plugins()],
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
            **passed_on,
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(
            f"Lightning refuses these trainer settings: {first_line(error)}.",
            "Check trainer.accelerator, trainer.devices and trainer.strategy.",
        ) from None


def require_ranks(trainer: L.Trainer) -> None:
    distributed = isinstance(trainer.strategy, ParallelStrategy)
    require_launched(trainer.num_devices * trainer.num_nodes, trainer.num_nodes, distributed)


def _quieten_lightning() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # a frozen backbone
    warnings.filterwarnings("ignore", "The `srun` command is available")  # one task needs none
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
