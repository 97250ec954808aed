"""`mone train`: the trained parts of a frozen backbone, on the common training loop."""

import filecmp
import os
import shutil
from itertools import chain, count, islice

import torch
from filelock import FileLock

from common.base.atomic import new_folder, writing, written_aside
from common.base.device import choose_device
from common.base.hashing import digest
from common.config.stored import flatten
from common.config.values import Values
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from common.runs.resuming import Parent, data_version
from common.tasks.mix import TaskMix
from common.tasks.source import TaskSource
from common.train.command import run_command
from common.train.hardware import choose_accelerator, choose_precision
from common.train.hooks import ModelHooks
from mone.model.backbone import round_to_bfloat16
from mone.model.network import MoNe
from mone.schema.training import TrainConfig
from mone.tiny.pretraining import pretrain, pretrained_folder
from mone.training import building
from mone.training.building import load_tokenizer, parents_backbone, task_source, untrained_model
from mone.training.calibrating import FILE, Statistics, run_calibration
from mone.training.continuing import take_weights
from mone.training.starting import set_start_values
from mone.training.trainable import TrainableMoNe, activation_bytes
from mone.verbs.cost import training_flops

__all__ = [
    "build_model",
    "command",
    "load_tokenizer",
    "make_backbone",
    "task_source",
    "untrained_model",
]

GPU_WORKERS = 2


def command(config: TrainConfig) -> None:
    task_source(config)
    config = config.replace(data=config.data.replace(in_context=not config.has_memory))
    config = TrainConfig.parse(config.given())
    _require_parents_backbone(config)
    if not config.dry_run:
        _require_own_backbone(config)
    run_command(Hooks(config))


class Hooks(ModelHooks[TrainConfig, TrainableMoNe]):
    def load_tokenizer(self) -> Tokenizer:
        config = self.config
        # A tiny backbone's size depends on its tokenizer, and a parent's tokenizer is compared.
        is_needed = not config.dry_run or config.backbone.is_tiny or config.init_from
        return load_tokenizer(config) if is_needed else Tokenizer("bytes")

    def build_model(self, tokenizer: Tokenizer) -> TrainableMoNe:
        return building.build_model(self.config, tokenizer)

    def activation_bytes(self, shape: TrainableMoNe, micro_batch_size: int, mixed: bool) -> int:
        return activation_bytes(shape, micro_batch_size, self.config.data.context, mixed)

    def flops(self) -> float:
        return training_flops(self.config)

    def make_inputs(self, tokenizer: Tokenizer) -> None:
        make_backbone(self.config, tokenizer)

    def await_inputs(self, tokenizer: Tokenizer) -> None:
        _await_backbone(self.config, tokenizer)

    def initialize(self, model: TrainableMoNe, tokenizer: Tokenizer) -> None:
        _initialize(model, self.config, tokenizer)
        trainer = self.config.trainer
        precision = choose_precision(trainer.precision, _accelerator(self.config))
        if precision == "bf16-mixed" and trainer.strategy != "fsdp":
            round_to_bfloat16(model.model.backbone)

    def take_weights(self, model: TrainableMoNe, parent: Parent, tokenizer: Tokenizer) -> None:
        take_weights(model, parent, tokenizer)

    def workers(self) -> int:
        if self.config.workers != "auto":
            return self.config.workers
        return 0 if _accelerator(self.config) == "cpu" else GPU_WORKERS


def build_model(config: TrainConfig | Values, tokenizer: Tokenizer) -> TrainableMoNe:
    """Do what `command` does before its first update, for use in your own training loop.

    That includes loading `init_from`, but not a checkpoint of `out` or of `resume_from`.
    `mone.training.building.build_model` only builds the model, without reading data or training.
    """
    config = TrainConfig.view(config)
    if torch.get_default_device().type == "meta":
        return building.build_model(config, tokenizer)
    _await_backbone(config, tokenizer)
    _initialize(model := building.build_model(config, tokenizer), config, tokenizer)
    parent, is_begun = Parent.of(config), Checkpoints(RunFolder(config.out).checkpoints).steps()
    if parent and not parent.is_resumed and not is_begun:
        with torch.device("meta"):
            shape = building.build_model(config, tokenizer)
        take_weights(shape, parent, tokenizer)  # which checks that they fit
        take_weights(model, parent, tokenizer)
    return model


def make_backbone(config: TrainConfig | Values, tokenizer: Tokenizer) -> None:
    """Give a run with `backbone=tiny` its own copy of the backbone."""
    config = TrainConfig.view(config)
    run = RunFolder(config.out)
    if config.backbone.is_tiny and not os.path.lexists(run.backbone):
        pretrained = parents_backbone(config) or pretrain(config, tokenizer)
        with new_folder(run.backbone) as folder:
            shutil.copytree(pretrained, folder)


def _await_backbone(config: TrainConfig, tokenizer: Tokenizer) -> None:
    """One process pretrains, under a lock, and the others then find it done."""
    is_made = RunFolder(config.out).backbone.exists() or parents_backbone(config)
    if config.backbone.is_tiny and not is_made:
        pretrain(config, tokenizer)


def _initialize(trainable: TrainableMoNe, config: TrainConfig, tokenizer: Tokenizer) -> None:
    model, settings = trainable.model, trainable.model.settings
    if not model.memories or (settings.init == "random" and not settings.standardize):
        return
    run, parent = RunFolder(config.out), Parent.of(config)
    is_begun = bool(Checkpoints(run.checkpoints).steps())
    source = task_source(config)
    source.use_version(data_version(config))
    if settings.init == "calibrated":
        _calibrate(trainable, source, config, tokenizer)
        return
    if not settings.standardize and (is_begun or parent):  # whose weights replace the start values
        return
    source.prepare(tokenizer, 0)  # which keeps the held-out text out of a mixture's parts
    if settings.standardize:
        _standardize(model, source)
    else:
        is_mixed = config.trainer.precision == "bf16-mixed"
        with torch.autocast("cpu", enabled=is_mixed and _accelerator(config) == "cpu"):
            set_start_values(model, source, config.trainer.enable_progress_bar)


def _accelerator(config: TrainConfig) -> str:
    return choose_accelerator(config.trainer.accelerator)


def _calibrate(
    trainable: TrainableMoNe,
    source: TaskSource | TaskMix,
    config: TrainConfig,
    tokenizer: Tokenizer,
) -> None:
    model = trainable.model
    # The ranks share one file: the first computes it, and the others then find it done.
    run, weights = RunFolder(config.out), trainable.description["backbone_fingerprint"]
    keys = flatten(config.given_only("memory", "data", "seed"))
    identity = digest([keys, weights, source.prepare(tokenizer, 0)])
    with writing(run.path), FileLock(run.path / ".calibration.lock"):
        parent = Parent.of(config)
        # A branch must train in its parent's coordinates, to the last bit.
        if parent and parent.is_resumed and (theirs := parent.run.path / FILE).is_file():
            with written_aside(run.path / FILE) as aside:
                shutil.copyfile(theirs, aside)
        bar = config.trainer.enable_progress_bar
        statistics = Statistics(run.path / FILE, identity, bar, keeps_weights=parent is not None)
        device = choose_device(_accelerator(config).replace("gpu", "cuda"))
        run_calibration(model, source, statistics, device, config.separate_questions)
    model.cpu()


def _standardize(model: MoNe, source: TaskSource | TaskMix) -> None:
    """Set the scales and shifts on about 1,000 tokens of training contexts."""
    segment = model.settings.segment
    contexts = (source.train_sample(0, source.easy_samples + index).context for index in count())
    tokens = chain.from_iterable(context.tolist() for context in contexts if context is not None)
    typical = torch.tensor(list(islice(tokens, segment * max(1, 1024 // segment))))
    model.standardize(typical.view(-1, segment))


def _require_parents_backbone(config: TrainConfig) -> None:
    """A child takes its parent's tiny backbone, so other `backbone` keys would have no effect."""
    parent = Parent.of(config)
    if (
        parent
        and config.backbone.is_tiny
        and parent.run.record()
        and not RunFolder(config.out).record()
    ):
        theirs, ours = (
            flatten({"backbone": keys.backbone.given() | {"seed": None}})
            for keys in (TrainConfig.view(parent.run.config()), config)
        )
        parent.require_fit(theirs, ours)


def _require_own_backbone(config: TrainConfig) -> None:
    """Refuse an unrelated `backbone/` in `out`. A run interrupted early may hold only this one."""
    run = RunFolder(config.out)
    if not config.backbone.is_tiny or run.record() or not os.path.lexists(run.backbone):
        return
    ours = parents_backbone(config) or pretrained_folder(config, load_tokenizer(config))
    names = [file.name for file in ours.glob("*")]
    if not names or filecmp.cmpfiles(ours, run.backbone, names, shallow=False)[0] != names:
        raise UserError(
            f"{run.path} is not a run, but holds backbone/.",
            "Choose another out=, or move it away.",
        )
