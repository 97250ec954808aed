"""From a `mone train` config to its tokenizer and model. Nothing here reads data or trains."""

from dataclasses import replace
from pathlib import Path

import torch

from common.base.files import cache_folder
from common.base.hashing import weights_fingerprint
from common.base.plugins import call
from common.config.data import Mix
from common.config.values import Values
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from common.tasks.mix import TaskMix
from common.tasks.niah_fwe import NiahFwe
from common.tasks.prompts import trained_prompts
from common.tasks.source import TaskSource, build_task_source
from mone.model.backbone import attach, load_backbone, untrained_backbone
from mone.model.loading import own_backbone
from mone.model.network import MoNe
from mone.model.settings import MemorySettings
from mone.schema.training import TrainConfig
from mone.tiny.architecture import tiny_model, tiny_tokenizer
from mone.tiny.pretraining import pretrained_folder
from mone.training.activations import ActivationCache, require_cacheable
from mone.training.answers import AnswerFinder
from mone.training.calibration import require_calibratable
from mone.training.distillation import Distillation
from mone.training.trainable import TrainableMoNe


def task_source(config: TrainConfig | Values) -> TaskSource | TaskMix:
    """Return the tasks of a `mone train` config."""
    data = TrainConfig.view(config).data
    if isinstance(data, Mix):
        return call("data", TaskMix, {"in_context": False} | data.arguments())
    return build_task_source({"in_context": False} | data.source_keys())


def load_tokenizer(config: TrainConfig | Values) -> Tokenizer:
    backbone = TrainConfig.view(config).backbone
    if backbone.is_tiny:
        if not isinstance(source := task_source(config), NiahFwe):
            raise UserError(
                "backbone=tiny is made for the words of data=niah_fwe, and knows no others.",
                "Choose another backbone, or give any Llama-like folder as backbone.name=.",
            )
        return tiny_tokenizer(source.ruler)
    load_backbone(backbone.name, weights=False)  # its errors name the right key
    return Tokenizer.of_model(backbone.name)


def parents_backbone(config: TrainConfig) -> Path | None:
    """Return the parent's tiny backbone, which a continued run reuses."""
    if (parent := Parent.of(config)) is None:
        return None
    folder = own_backbone(parent.path) if parent.path.name == "model" else parent.run.backbone
    return folder if folder.is_dir() else None


def build_model(config: TrainConfig, tokenizer: Tokenizer) -> TrainableMoNe:
    """Under the meta device, this builds the shape alone. Otherwise a tiny backbone must exist."""
    settings, name = _memory_settings(config), config.backbone.name
    is_tiny, shape_only = config.backbone.is_tiny, torch.get_default_device().type == "meta"
    with torch.random.fork_rng():
        if not is_tiny:
            backbone = untrained_backbone(name) if shape_only else load_backbone(name)
        elif shape_only:
            backbone = tiny_model(config.backbone, tokenizer)
        else:  # another rank may be here before rank 0 has put the copy into the run
            copy = RunFolder(config.out).backbone
            backbone = load_backbone(
                copy
                if copy.exists()
                else parents_backbone(config) or pretrained_folder(config, tokenizer)
            )
    model = attach(backbone, settings, with_memory=config.has_memory)
    folder, source = Path(name).expanduser(), task_source(config)
    fingerprint = None if shape_only else weights_fingerprint(backbone)
    description = {
        "backbone": str(folder.resolve()) if not is_tiny and folder.is_dir() else name,
        "backbone_fingerprint": fingerprint,
        "source": config.data.target,  # for the model card; it is never imported
        "data": config.data.arguments() | {"chat": source.chat},
    }
    if model.memories and settings.init == "calibrated":
        require_calibratable(model)
        if config.trainer.strategy == "fsdp":
            raise UserError("A calibrated memory cannot be sharded.", "Use trainer=ddp.")
    if config.activation_cache_gb and model.memories:
        require_cacheable(model)
        where = cache_folder() / "activations", 1e9 * config.activation_cache_gb
        if fingerprint:
            model.segment_cache = ActivationCache(model, fingerprint, *where)
    steps, share = config.trainer.max_steps, config.adapter_lr_share
    finder, distillation = AnswerFinder(tokenizer, source.answers_are_spans), None
    if config.distillation and model.memories:
        distillation = Distillation(config.distillation, trained_prompts(tokenizer, source.chat))
    return TrainableMoNe(
        model,
        description,
        steps,
        share,
        finder=finder,
        distillation=distillation,
        separate_questions=config.separate_questions,
        same_final_lr=config.same_final_lr,
    )


def untrained_model(config: TrainConfig | Values) -> MoNe:
    """Return the model of a config with a random backbone: enough for its size and its speed."""
    config = TrainConfig.view(config)
    settings = _memory_settings(config)
    if config.backbone.is_tiny:
        backbone = tiny_model(config.backbone, load_tokenizer(config))
    else:
        backbone = untrained_backbone(config.backbone.name)
    return MoNe(backbone, settings, with_memory=config.has_memory)


def _memory_settings(config: TrainConfig) -> MemorySettings:
    settings = call("memory", MemorySettings, config.memory.given())
    if settings.blocks == 1 or settings.horizon is not None:
        return settings
    segments = max(1, config.data.context // settings.segment)
    if settings.blocks > segments:
        raise UserError(
            f"memory.blocks={settings.blocks} would leave some untrained: a block opens per "
            f"segment at most, and a training context has {segments}.",
            "Use fewer blocks, a shorter memory.segment or a longer data.context.",
        )
    return replace(settings, horizon=segments)
