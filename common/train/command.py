"""The `train` subcommand: what it prints for a run or a dry run."""

from dataclasses import replace

import torch

from common.base.budget import describe_time
from common.base.terminal import quantity
from common.config.estimate import MEMORY
from common.config.training import TrainingConfig
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.train.branching import start_of_branch
from common.train.loop import Config, Metrics, ModelHooks, Training, train


def run_command(config: Config, method: ModelHooks[Config]) -> None:
    keys = TrainingConfig.view(config)
    if keys.dry_run:
        print(_dry_run(config, method))
    elif metrics := train(config, method):
        print(_summary(keys.out, metrics))


def _summary(out: str, metrics: Metrics) -> str:
    """Return the line that a command prints for a finished run."""
    figures = (
        f"{key} {metrics[key]:.4f}" for key in ("val/loss", "val/accuracy") if key in metrics
    )
    return ", ".join([f"{out}: step {metrics['step']}", *figures])


def _dry_run(config: Config, method: ModelHooks[Config]) -> str:
    """Return the estimates for a job. Its devices need not be present on this machine."""
    keys = TrainingConfig.view(config)
    settings = keys.trainer
    devices = settings.devices
    devices = max(1, torch.cuda.device_count()) if devices in ("auto", -1) else devices
    devices = len(devices) if isinstance(devices, list) else devices
    if not isinstance(devices, int) or devices < 1:
        raise UserError(f"trainer.devices={devices} is not valid.", "Give a count, or auto.")
    here = settings.replace(devices=1, num_nodes=1, strategy="auto", accelerator="auto")
    training = Training(config, RunFolder(keys.out), method, here)
    training.batches = replace(training.batches, world_size=devices * settings.num_nodes)
    model, context = training.build_shape(), training.batches.source.context
    mixed = training.trainer.precision.startswith("bf16") or (
        settings.precision == "auto" and settings.accelerator in ("cuda", "gpu")
    )
    room = None if settings.accelerator == "cpu" else MEMORY[keys.gpu] * 10**9
    sizing, batches = training.size_for(room, mixed), training.batches
    memory = training.footprint(sizing, room, mixed).describe(training.trainer.strategy.root_device)
    where = f"the {keys.gpu.upper()}'s {MEMORY[keys.gpu]} GB" if room else "a CPU"
    fitted = [f"For {where}, auto gives {sizing.describe()}."] if keys.has_auto_sizing else []
    left, parent = 1.0, training.parent
    if parent and parent.is_resumed:
        left -= start_of_branch(parent, training.config)[1] / settings.max_steps
    elif parent and method.take_weights and isinstance(training.tokenizer, Tokenizer):
        method.take_weights(model, parent, training.tokenizer)
    flops = left * method.flops(config) if method.flops else 0
    time = [describe_time(flops, batches.world_size, keys)] if flops else []
    micro_batches = quantity(batches.accumulation, "micro-batch", "micro-batches")
    return (
        f"{keys.out}: {sum(p.numel() for p in model.parameters()):,} parameters, "
        f"{quantity(settings.max_steps, 'step')} of {batches.batch_size} x {context:,} tokens\n"
        f"Devices: {batches.world_size}, each with {micro_batches} of {batches.micro_batch_size} "
        "per step\n"
    ) + "\n".join([*fitted, memory, *time])
