"""`mone train`: the trained parts of a frozen backbone, on the common training loop."""

import filecmp
import os
import shutil
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.data.source import source_keys
from common.data.tokenizer import Tokenizer
from common.errors import UserError, require_number
from common.files import new_folder
from common.hashing import weights_fingerprint
from common.limits import require_limits
from common.plugins import call
from common.run_folder import RunFolder
from common.tasks.niah_fwe import NiahFwe
from common.tasks.source import TaskSource, build_task_source
from common.train.command import run_command
from common.train.loop import ModelHooks
from mone.model.backbone import TINY, attach, load_backbone, untrained_backbone
from mone.model.network import MoNe
from mone.model.settings import MemorySettings
from mone.tiny.architecture import tiny_model, tiny_tokenizer
from mone.tiny.pretraining import pretrain, pretrained_folder
from mone.training.trainable import TrainableMoNe, activation_bytes


def task_source(config: dict[str, Any]) -> TaskSource:
    """Return the tasks of a `mone train` config."""
    return build_task_source({"in_context": False} | source_keys(config["data"]))


def _memory_settings(config: dict[str, Any]) -> MemorySettings:
    settings = call("memory", MemorySettings, config["memory"])
    if settings.blocks == 1 or settings.horizon is not None:
        return settings
    require_number("data.context", config["data"]["context"], whole=True, at_least=1)
    segments = max(1, config["data"]["context"] // settings.segment)
    if settings.blocks > segments:
        raise UserError(
            f"memory.blocks={settings.blocks} would leave some untrained: a block opens per "
            f"segment at most, and a training context has {segments}.",
            "Use fewer blocks, a shorter memory.segment or a longer data.context.",
        )
    return replace(settings, horizon=segments)


def load_tokenizer(config: dict[str, Any]) -> Tokenizer:
    if config["backbone"]["name"] == TINY:
        if not isinstance(source := task_source(config), NiahFwe):
            raise UserError(
                "backbone=tiny is made for the words of data=niah_fwe, and knows no others.",
                "Choose another backbone, or give any Llama-like folder as backbone.name=.",
            )
        return tiny_tokenizer(source.ruler)
    load_backbone(config["backbone"]["name"], weights=False)  # its errors name the right key
    return Tokenizer.of_model(config["backbone"]["name"])


def build_model(config: dict[str, Any], tokenizer: Tokenizer) -> TrainableMoNe:
    """Under the meta device, this builds the shape alone."""
    settings, name = _memory_settings(config), config["backbone"]["name"]
    require_number("adapter_lr_share", config["adapter_lr_share"], at_least=0)
    shape_only = torch.get_default_device().type == "meta"
    with torch.random.fork_rng():
        if name != TINY:
            backbone = load_backbone(name, weights=not shape_only)
        elif shape_only:
            backbone = tiny_model(config["backbone"], tokenizer)
        else:  # another rank may be here before rank 0 has put the copy into the run
            copy = RunFolder(config["out"]).backbone
            backbone = load_backbone(copy if copy.exists() else pretrain(config, tokenizer))
    model = attach(backbone, settings, with_memory=config["method"]["name"] == "mone")
    if settings.standardize and model.memories and not shape_only:
        model.standardize(_typical_tokens(config, tokenizer, settings.segment))
    folder = Path(name).expanduser()
    description = {
        "backbone": str(folder.resolve()) if name != TINY and folder.is_dir() else name,
        "backbone_fingerprint": None if shape_only else weights_fingerprint(backbone),
        "source": config["data"]["_target_"],  # for the model card; it is never imported
        "data": {
            key: value for key, value in source_keys(config["data"]).items() if key != "_target_"
        },
    }
    steps = config["trainer"]["max_steps"]
    return TrainableMoNe(model, description, steps, config["adapter_lr_share"])


def untrained_model(config: dict[str, Any]) -> MoNe:
    """Return the model of a config with a random backbone: enough for its size and its speed."""
    settings, name = _memory_settings(config), config["backbone"]["name"]
    if name == TINY:
        backbone = tiny_model(config["backbone"], load_tokenizer(config))
    else:
        backbone = untrained_backbone(name)
    return MoNe(backbone, settings, with_memory=config["method"]["name"] != "lora")


def _typical_tokens(config: dict[str, Any], tokenizer: Tokenizer, segment: int) -> Tensor:
    """Return about 1,000 tokens of training contexts, as segments."""
    source = task_source(config)
    source.use_tokenizer(tokenizer)
    contexts = (source.train_sample(0, source.easy_samples + index).context for index in count())
    tokens = chain.from_iterable(context.tolist() for context in contexts if context is not None)
    return torch.tensor(list(islice(tokens, segment * max(1, 1024 // segment)))).view(-1, segment)


def make_backbone(config: dict[str, Any], tokenizer: Tokenizer) -> None:
    """Give a run with `backbone=tiny` its own copy of the backbone."""
    run = RunFolder(config["out"])
    if config["backbone"]["name"] == TINY and not os.path.lexists(run.backbone):
        pretrained = pretrain(config, tokenizer)
        with new_folder(run.backbone) as folder:
            shutil.copytree(pretrained, folder)


def _require_own_backbone(config: dict[str, Any]) -> None:
    """Refuse a `backbone/` that no run made. One that was cut off early has only that to show."""
    run = RunFolder(config["out"])
    if config["backbone"]["name"] != TINY or run.record() or not os.path.lexists(run.backbone):
        return
    ours = pretrained_folder(config, load_tokenizer(config))
    names = [file.name for file in ours.glob("*")]
    if not names or filecmp.cmpfiles(ours, run.backbone, names, shallow=False)[0] != names:
        raise UserError(
            f"{run.path} is not a run, but holds backbone.", "Choose another out=, or move it away."
        )


def command(config: dict[str, Any]) -> None:
    require_limits(config)
    if config["method"]["name"] not in ("mone", "lora"):
        raise UserError(
            f"method={config['method']['name']} has nothing to train.",
            "Train method=mone or method=lora, and give the others to `mone eval`.",
        )
    task_source(config)
    config = config | {"data": config["data"] | {"in_context": config["method"]["name"] == "lora"}}
    if config["dry_run"] is False:
        _require_own_backbone(config)
    run_command(config, ModelHooks(build_model, load_tokenizer, make_backbone, activation_bytes))
