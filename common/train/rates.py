"""The speeds that `pilot` has measured, and the trainings to which each applies.

A speed is cached as `rates/<the training's shape>/<its hardware>.json`.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from common.base.atomic import write_json, writing
from common.base.cache import cache_folder
from common.base.files import read_json
from common.base.hashing import digest
from common.base.terminal import duration
from common.base.versions import __version__
from common.config.estimate import Estimated, rounded
from common.config.fields import Count, Positive
from common.config.section import Section
from common.config.training import TrainingConfig
from common.config.values import dotted
from common.errors import UserError
from common.train.hardware import devices_per_node, name_of

# A step takes as long whatever these keys are, or they are part of the hardware.
NOT_OF_THE_SHAPE = re.compile(
    r"out|seed|dry_run|gpu|mfu|init_from|resume_from|(checkpoint|logger)\..*"
    r"|data\.(cache_dir|in_context|validation_samples)"
    r"|optimizer\.(lr|betas|eps|weight_decay|warmup|warmup_steps|final_lr_share|schedule|decay)"
    r"|trainer\.(accelerator|devices|num_nodes|timeout_minutes|max_steps|gradient_norm_limit"
    r"|log_every_n_steps|val_check_interval|enable_progress_bar)"
)


class Hardware(NamedTuple):
    device: str
    is_gpu: bool
    devices: int  # over all nodes

    def __str__(self) -> str:
        return f"{self.devices} x {self.device}"

    def describe(self, hours: float) -> str:
        """Return device hours in words, with the time that they take on this hardware."""
        unit = "GPU" if self.is_gpu else "CPU"
        elapsed = duration(3600 * hours / self.devices)
        return f"{rounded(hours)} {unit} hours, or {elapsed} on {self}"


class Rate(Section):
    device: str
    is_gpu: bool
    per_node: Count
    nodes: Count
    step_seconds: Positive
    measured_at: str  # in ISO 8601

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.device, self.is_gpu, self.per_node * self.nodes)

    def hours(self, steps: int) -> float:
        """Return the time of `steps` steps, summed over the devices."""
        return steps * self.step_seconds * self.hardware.devices / 3600

    def describe(self, steps: int) -> str:
        return (
            f"The steps take {self.hardware.describe(self.hours(steps))}, at the "
            f"{self.step_seconds:.3g} s per step that `pilot` measured on {self.measured_at[:10]}."
        )


def shape_digest(config: TrainingConfig) -> str:
    """Hash all that the time of a step depends on, but for the hardware."""
    keys = dotted(config.to_dict())
    if keys.get("schedule.horizon") == config.trainer.max_steps:  # it counts steps, not tokens
        del keys["schedule.horizon"]
    shape = sorted(item for item in keys.items() if not NOT_OF_THE_SHAPE.fullmatch(item[0]))
    return digest([__version__, shape])


def store_rate(config: TrainingConfig, rate: Rate) -> None:
    file = _folder(config) / f"{digest([rate.device, rate.per_node, rate.nodes])}.json"
    with writing(file, "Set PROTEUS_MONE_CACHE to another folder."):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, rate.to_dict())


def find_rate(config: TrainingConfig, asked: Estimated) -> Rate | None:
    """Return what `pilot` measured for this shape on the hardware that a dry run is about.

    That is this machine's GPUs. Without any, as on a login node, it is the GPU that `asked`
    assumes, and failing that this machine's CPU.
    """
    if asked.mfu is not None:
        return None
    trainer = config.trainer
    rates = [rate for rate in _stored(config) if rate.nodes == trainer.num_nodes]
    rates.sort(key=lambda rate: rate.measured_at, reverse=True)

    def on_this(device: str) -> list[Rate]:
        wanted = name_of(torch.device(device)), devices_per_node(trainer)
        return [rate for rate in rates if (rate.device, rate.per_node) == wanted]

    if trainer.accelerator == "cpu":
        found = on_this("cpu")
    elif asked.gpu is None and torch.cuda.is_available():
        found = on_this("cuda")
    else:
        found = [rate for rate in rates if asked.assumed_gpu in _words(rate.device)]
        if trainer.devices not in ("auto", -1):  # else a node's count is not known here
            found = [rate for rate in found if rate.per_node == devices_per_node(trainer)]
        if asked.gpu is None and trainer.accelerator == "auto":
            found += on_this("cpu")
    return next(iter(found), None)


def _words(device: str) -> list[str]:
    """Split a name such as `NVIDIA A100-SXM4` into words, spelled as `gpu=` spells them."""
    return re.split("[ -]", device.lower().replace("rtx ", "rtx"))


def _stored(config: TrainingConfig) -> list[Rate]:
    rates = []
    for file in _folder(config).glob("*.json"):
        with suppress(UserError):  # the next pilot replaces a damaged file
            rates.append(Rate.parse(read_json(file)))
    return rates


def _folder(config: TrainingConfig) -> Path:
    return cache_folder() / "rates" / shape_digest(config)
