"""The `train` subcommand: what it prints for a run or a dry run."""

from dataclasses import replace

from common.base.device import choose_device
from common.base.terminal import quantity
from common.config.estimate import MEMORY
from common.data.batches import Batches
from common.data.tokenizer import Tokenizer
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.runs.resuming import find_start
from common.tasks.building import build_source
from common.train.hardware import devices_per_node
from common.train.hooks import Config, Model, ModelHooks
from common.train.loop import train
from common.train.rates import find_rate
from common.train.sizing import Sizer
from common.train.trainer import build_trainer

ON_ONE_DEVICE = {"devices": 1, "num_nodes": 1, "strategy": "auto"}


def run_command(hooks: ModelHooks[Config, Model]) -> None:
    if hooks.config.dry_run:
        print("\n".join(_dry_run(hooks)))
    elif metrics := train(hooks):
        shown = [key for key in ("val/loss", "val/accuracy") if key in metrics]
        values = [f"{key} {metrics[key]:.4f}" for key in shown]
        print(", ".join([f"{hooks.config.out}: step {metrics['step']}", *values]))


def _dry_run(hooks: ModelHooks[Config, Model]) -> list[str]:
    """Return the estimates for a job, by line. Its devices need not be present on this machine."""
    config, keys = hooks.config, hooks.config.trainer
    world_size = devices_per_node(keys) * keys.num_nodes
    local = build_trainer(keys.replace(**ON_ONE_DEVICE, accelerator=choose_device("auto").type))
    config.optimizer.find_class()
    batches = Batches(
        build_source(config.data),
        seed=config.seed,
        batch_size=config.data.batch_size,
        micro_batch_limit=config.data.micro_batch_size,
        world_size=world_size,
    )
    tokenizer = hooks.load_tokenizer()
    wants_gpu = keys.accelerator in ("cuda", "gpu")
    mixed = local.precision.startswith("bf16") or (keys.precision == "auto" and wants_gpu)
    gpu = config.assumed_gpu
    capacity = None if keys.accelerator == "cpu" else MEMORY[gpu] * 10**9
    sizer = Sizer(hooks, tokenizer, batches, capacity, mixed)
    shape = sizer.shape()
    start = find_start(config, Checkpoints(RunFolder(config.out).checkpoints))
    if start.weights_from and isinstance(tokenizer, Tokenizer):  # else only its size is known
        hooks.take_weights(shape, start.weights_from, tokenizer)

    sizing = sizer.choose()
    batches = replace(batches, micro_batch_limit=sizing.micro_batch_size)

    parameters = sum(parameter.numel() for parameter in shape.parameters())
    micro_batches = quantity(batches.accumulation, "micro-batch", "micro-batches")
    lines = [
        f"{config.out}: {parameters:,} parameters, {quantity(keys.max_steps, 'step')} of "
        f"{batches.batch_size} x {batches.source.context:,} tokens",
        f"Devices: {world_size}, each with {micro_batches} of {batches.micro_batch_size} per step",
    ]
    if config.has_auto_sizing:
        where = f"the {gpu.upper()}'s {MEMORY[gpu]} GB" if capacity else "a CPU"
        lines.append(f"For {where}, auto gives {sizing.describe()}.")
    lines.append(sizer.footprint(sizing).describe(local.strategy.root_device))
    inherited = start.step if start.parent else 0
    if rate := find_rate(config, config):
        lines.append(rate.describe(keys.max_steps - inherited))
    elif flops := (1 - inherited / keys.max_steps) * hooks.flops():
        lines.append(config.describe_time(flops, world_size))
    return lines
