"""Pretraining the tiny backbone: on the tasks in context, and on copying any run of tokens."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor
from transformers import Qwen2ForCausalLM

from common.base.atomic import writing
from common.base.cache import cache_folder
from common.base.loss import IGNORED, Score, score_targets
from common.config.training import TrainingConfig
from common.data.source import Sample
from common.data.tokenizer import Tokenizer
from common.runs import upgrade
from common.tasks.niah_fwe import NiahFwe
from common.train.hooks import ModelHooks
from common.train.loop import train
from common.train.model import Trainable
from mone.schema.model import TinyBackbone
from mone.schema.training import TrainConfig
from mone.tiny.architecture import tiny_model

# Part of the cache key. Raise it when the pretraining or the backbone's initialization changes.
RECIPE_VERSION = 1
COPIED = 12
PAIRS_WEIGHT = 10.0
OPTIMIZER = {
    "_target_": "adamw",
    "betas": [0.9, 0.95],
    "eps": 1e-8,
    "weight_decay": 0.0,
    "warmup": 0.05,
    "final_lr_share": 0.0,
}
TRAINER = {
    "devices": 1,
    "num_nodes": 1,
    "strategy": "auto",
    "precision": "32-true",
    "gradient_clip_val": 1.0,
}


class PretrainingData(NiahFwe):
    """The tasks in context, each followed by a run of random tokens and its copy."""

    def train_sample(self, seed: int, index: int) -> Sample:
        task, tokenizer = super().train_sample(seed, index), self.prompts.tokenizer
        random = np.random.default_rng([seed, index])
        run = random.integers(tokenizer.end_id + 1, tokenizer.vocab_size, 2 * COPIED)
        # The copy begins anywhere, so that its distance says nothing.
        copy = run[random.integers(COPIED) :][:COPIED]
        input_ids = np.concatenate([task.input_ids, [tokenizer.end_id], run, copy[:-1]])
        targets = np.concatenate([task.targets, np.full(1 + len(run), IGNORED), copy[1:]])
        return Sample(input_ids, targets)


class Pretraining(Trainable):
    """With `pairs`, a second loss has the last layer's input show each token and its predecessor.

    A model of real text keeps both, and its copying heads build on that. From random weights, the
    copying alone would take many thousands of steps to find it.
    """

    def __init__(self, backbone: Qwen2ForCausalLM, pairs: bool = False) -> None:
        super().__init__()
        self.backbone = backbone
        self.pairs = pairs

    def score(self, input_ids: Tensor, targets: Tensor) -> Score:
        asked = targets != IGNORED
        output = self.backbone.model(input_ids, use_cache=False, output_hidden_states=self.pairs)
        hidden = output.last_hidden_state[asked]
        score = score_targets(hidden[None], self.backbone.lm_head, targets[asked][None])
        if not self.pairs:
            return score
        embedded, last_input = output.hidden_states[0], output.hidden_states[-2]
        half = embedded.detach().chunk(2, -1)[0]
        wanted = torch.cat([half[:, 1:], half[:, :-1]], -1)
        missed = 1 - F.cosine_similarity(last_input[:, 1:], wanted, dim=-1)
        return score._replace(penalty=PAIRS_WEIGHT * missed.mean() * asked.sum())

    def parameter_groups(self) -> list[dict[str, Any]]:
        embedding = self.backbone.model.embed_tokens.weight
        others = [parameter for parameter in self.parameters() if parameter is not embedding]
        # Rare tokens get noisy updates, which would blur what tells them apart.
        return [{"params": others}, {"params": [embedding], "lr_share": 0.3}]

    def save_pretrained(self, save_directory: Path) -> None:
        self.backbone.save_pretrained(save_directory)


class PretrainingHooks(ModelHooks[TrainingConfig, Pretraining]):
    label = "Pretraining the backbone"

    def __init__(self, config: TrainConfig, tokenizer: Tokenizer) -> None:
        assert isinstance(config.backbone, TinyBackbone)
        super().__init__(_recipe(config, config.backbone, tokenizer))
        self.settings = config.backbone
        self.tokenizer = tokenizer

    def load_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def build_model(self, tokenizer: Tokenizer) -> Pretraining:
        return Pretraining(tiny_model(self.settings, tokenizer), self.settings.pairs)


def pretrained_folder(config: TrainConfig, tokenizer: Tokenizer) -> Path:
    """Return where `pretrain` puts the backbone for a `mone train` config."""
    return Path(PretrainingHooks(config, tokenizer).config.out, "model")


def pretrain(config: TrainConfig, tokenizer: Tokenizer) -> Path:
    """Return the folder of the backbone for a `mone train` config, pretraining it if need be.

    It is a run of its own in the cache, so it resumes, and the jobs of a sweep share it.
    """
    hooks = PretrainingHooks(config, tokenizer)
    out = Path(hooks.config.out)
    print(f"The tiny backbone is pretrained once, in {out}", file=sys.stderr)
    with (
        writing(out.parent, "Set PROTEUS_MONE_CACHE to another folder."),
        FileLock(out.with_suffix(".lock")),
        torch.random.fork_rng(),
    ):
        train(hooks, alone=True)
    return out / "model"


def _recipe(config: TrainConfig, settings: TinyBackbone, tokenizer: Tokenizer) -> TrainingConfig:
    data = config.data.to_dict() | {
        "_target_": f"{__name__}.{PretrainingData.__name__}",
        "in_context": True,
        "context": config.data.shortest_context,
        "easy_samples": 0,
        "batch_size": settings.batch_size,
        "micro_batch_size": settings.batch_size,
    }
    recipe = {
        "backbone": settings.to_dict(),
        "data": data,
        "optimizer": OPTIMIZER | {"lr": settings.lr},
        "seed": settings.seed,
    }
    hashed = [RECIPE_VERSION, upgrade.hashed_pretraining(recipe), tokenizer.fingerprint]
    name = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:32]
    trainer = config.trainer.to_dict() | TRAINER | {"max_steps": settings.steps}
    launch = {
        "out": str(cache_folder(None) / "backbones" / name),
        "trainer": trainer,
        "logger": {"name": "local"},
        "checkpoint": config.checkpoint.to_dict(),
    }
    return TrainingConfig.parse(recipe | launch)
