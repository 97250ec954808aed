"""From a `mone train` config to its tokenizer and model. Nothing here reads data."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from common.base.cache import cache_folder
from common.base.hashing import weights_fingerprint
from common.config.data import NiahFwe
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.building import build_task_source
from common.tasks.prompts import trained_prompts
from mone.model.backbone import attach, load_backbone, untrained_backbone
from mone.model.fast import FastMoNe
from mone.schema.model import MemoryKeys, TinyBackbone
from mone.schema.training import TrainConfig
from mone.tiny.architecture import tiny_model, tiny_tokenizer
from mone.tiny.copies import find_backbone
from mone.training.activations import ActivationCache, require_cacheable
from mone.training.answers import AnswerFinder
from mone.training.init.answers.fitted import freeze
from mone.training.init.constants import set_constants
from mone.training.init.initialize import require_initializable
from mone.training.slots import TrainableSlots
from mone.training.trainable import TrainableMoNe


def load_tokenizer(config: TrainConfig) -> Tokenizer:
    if not config.backbone.is_tiny:
        load_backbone(config.backbone.name, weights=False)  # its errors name the right key
        return Tokenizer.of_model(config.backbone.name)
    if not isinstance(config.data, NiahFwe):
        raise UserError(
            "backbone=tiny is made for the words of data=niah_fwe, and knows no others.",
            "Choose another backbone, or give any Llama-like folder as backbone.name=.",
        )
    return tiny_tokenizer(config.data)


def build_model(config: TrainConfig, tokenizer: Tokenizer) -> TrainableMoNe:
    """Return the model before `initialize`. Under the meta device, this builds its shape alone."""
    source = build_task_source(config.data)
    settings = _memory_settings(config)
    shape_only = torch.get_default_device().type == "meta"
    with torch.random.fork_rng():
        if shape_only:
            backbone = _untrained_backbone(config)
        elif config.backbone.is_tiny:
            backbone = load_backbone(find_backbone(config, tokenizer))
        else:
            backbone = load_backbone(config.backbone.name)
    model = attach(backbone, settings, with_memory=config.has_memory)
    set_constants(model, config.init)
    require_initializable(model, config)
    if config.init.name == "fitted":
        for index in model.memories.indices():
            freeze(model.papers_memory(index))
    fingerprint = None if shape_only else weights_fingerprint(backbone)
    if config.activation_cache_gb and model.memories:
        require_cacheable(model, config.calibration.lookback)
        if fingerprint:
            folder = cache_folder() / "activations"
            model.cache = ActivationCache(
                model, fingerprint, folder, 1e9 * config.activation_cache_gb
            )
    description = {
        "backbone": _backbone_name(config),
        "backbone_fingerprint": fingerprint,
        "source": config.data.target,  # for the model card; it is never imported
        "data": config.data.arguments() | {"chat": source.chat},
    }
    if config.init.name == "fitted":  # a run that continues this model must leave it frozen too
        description["init"] = config.init.name
    finder = AnswerFinder(tokenizer, source.answers_are_spans)
    prompts = trained_prompts(tokenizer, source.chat) if config.loss.distillation else None
    kind = TrainableSlots if model.slots else TrainableMoNe
    return kind(model, config, description, finder, prompts)


def untrained_model(config: TrainConfig) -> FastMoNe:
    """Return the model of a config with a random backbone: enough for its size and its speed."""
    settings = _memory_settings(config)
    model = FastMoNe(_untrained_backbone(config), settings, with_memory=config.has_memory)
    set_constants(model, config.init)
    return model


def _untrained_backbone(config: TrainConfig) -> PreTrainedModel:
    if isinstance(config.backbone, TinyBackbone):
        return tiny_model(config.backbone, load_tokenizer(config))
    return untrained_backbone(config.backbone.name)


def _backbone_name(config: TrainConfig) -> str:
    """A folder is stored by its absolute path, so that the model opens from anywhere."""
    folder = Path(config.backbone.name).expanduser()
    is_folder = not config.backbone.is_tiny and folder.is_dir()
    return str(folder.resolve()) if is_folder else config.backbone.name


def _memory_settings(config: TrainConfig) -> MemoryKeys:
    """Return the `memory` keys, with the horizon that a saved model needs."""
    settings = config.memory
    if settings.blocks == 1 or settings.horizon is not None:
        return settings
    segments = max(1, config.data.context // settings.segment)
    if settings.blocks > segments:
        raise UserError(
            f"memory.blocks={settings.blocks} would leave some untrained: a block opens per "
            f"segment at most, and a training context has {segments}.",
            "Use fewer blocks, a shorter memory.segment or a longer data.context.",
        )
    return settings.model_copy(update={"horizon": segments})
