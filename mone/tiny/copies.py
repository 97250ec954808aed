"""A run with the tiny backbone keeps its own copy, from the cache or from its parent."""

import filecmp
import os
import shutil
from pathlib import Path

from common.base.atomic import new_folder
from common.config.values import dotted
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from mone.model.loading import own_backbone
from mone.schema.training import TrainConfig
from mone.tiny.pretraining import pretrain, pretrained_folder


def find_backbone(config: TrainConfig, tokenizer: Tokenizer) -> Path:
    """Return the run's copy, or else its origin: a rank may ask before rank 0 has copied it."""
    copy = RunFolder(config.out).backbone
    return copy if copy.exists() else _parents(config) or pretrain(config, tokenizer)


def copy_backbone(config: TrainConfig, tokenizer: Tokenizer) -> None:
    if not os.path.lexists(copy := RunFolder(config.out).backbone):
        origin = find_backbone(config, tokenizer)
        with new_folder(copy) as folder:
            shutil.copytree(origin, folder)


def require_parents_backbone(config: TrainConfig) -> None:
    """A child takes its parent's tiny backbone, so other `backbone` keys would have no effect."""
    parent = Parent.of(config)
    if parent and parent.run.record() and not RunFolder(config.out).record():
        sections = parent.run.config().get("backbone", {}), config.backbone.to_dict()
        parent.require_fit(*(dotted(keys | {"seed": None}, "backbone.") for keys in sections))


def require_own_backbone(config: TrainConfig, tokenizer: Tokenizer) -> None:
    """Refuse an unrelated `backbone/` in `out`. A run interrupted early may hold only this one."""
    run = RunFolder(config.out)
    if run.record() or not os.path.lexists(run.backbone):
        return
    ours = _parents(config) or pretrained_folder(config, tokenizer)
    names = [file.name for file in ours.glob("*")]
    if not names or filecmp.cmpfiles(ours, run.backbone, names, shallow=False)[0] != names:
        raise UserError(
            f"{run.path} is not a run, but holds backbone/.",
            "Choose another out=, or move it away.",
        )


def _parents(config: TrainConfig) -> Path | None:
    if (parent := Parent.of(config)) is None:
        return None
    folder = own_backbone(parent.path) if parent.path.name == "model" else parent.run.backbone
    return folder if folder.is_dir() else None
