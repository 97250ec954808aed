"""The config, tokenizer and licence of a training's `hf` model.

A run keeps a copy of them in its backbone/, so its checkpoints open without the original.
"""

from pathlib import Path

from transformers import PreTrainedConfig

from common.base.atomic import written_aside
from common.base.pretrained import folder_of, load_tokenizer, loading
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.runs.cards import keep_terms
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from proteus.pretrained.loading import IF_BROKEN, IF_MISSING, hybrid_config
from proteus.schema.training import TrainConfig


def base_config(config: TrainConfig) -> PreTrainedConfig:
    return hybrid_config(_kept_copy(config) or str(config.hf))


def base_tokenizer(config: TrainConfig) -> Tokenizer:
    if folder := _kept_copy(config):
        return Tokenizer.saved_in(folder)
    name = str(config.hf)
    rows = base_config(config).vocab_size  # which refuses any other model first
    with loading("tokenizer of", name, IF_MISSING, IF_BROKEN):
        load_tokenizer(name)  # `Tokenizer` would suggest keys that hf= does not take
    tokenizer = Tokenizer.of_model(name)
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"The tokenizer of {name} has {tokenizer.vocab_size:,} tokens, and its model {rows:,}.",
            "Put the model's own tokenizer into its folder.",
        )
    return tokenizer


def keep_base(config: TrainConfig, tokenizer: Tokenizer) -> None:
    run = RunFolder(config.out)
    if _kept_copy(config) != run.backbone:
        settings = base_config(config)
        vars(settings).pop("proteus", None)  # the run has a schedule of its own
        with written_aside(run.backbone) as folder:
            settings.save_pretrained(folder)
            tokenizer.save(folder)
            name = str(_kept_copy(config) or config.hf)
            if base := folder_of(name):
                keep_terms(base, None if Path(name).expanduser().is_dir() else name, folder)


def _kept_copy(config: TrainConfig) -> Path | None:
    parent = Parent.of(config)
    for run in (RunFolder(config.out), *([parent.run] if parent else [])):
        if run.record() and run.config().get("hf") and run.backbone.is_dir():
            return run.backbone
    return None
