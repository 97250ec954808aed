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
from torch import Tensor, nn
from transformers import Qwen2ForCausalLM

from common.base.atomic import writing
from common.base.files import cache_folder
from common.base.loss import IGNORED, Score, score_targets
from common.config.training import TrainingConfig
from common.config.values import Values
from common.data.source import Sample
from common.data.tokenizer import Tokenizer
from common.tasks.niah_fwe import NiahFwe
from common.train.loop import ModelHooks, train
from mone.schema.model import TinyBackbone
from mone.schema.training import TrainConfig
from mone.tiny.architecture import tiny_model

# Part of the cache key. Raise it when the pretraining or the backbone's initialization changes.
RECIPE_VERSION = 1
# Also part of the key: the import path that `PretrainingData` was released with.
STORED_NAME = "mone.pretraining.PretrainingData"
COPIED = 12
PAIRS_WEIGHT = 10.0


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


class Pretraining(nn.Module):
    """With `pairs`, a second loss has the last layer's input show each token and its predecessor.

    A model of real text keeps both, and its copying heads build on that. From random weights, the
    copying alone would take many thousands of steps to find it.
    """

    def __init__(self, backbone: Qwen2ForCausalLM, pairs: bool = False) -> None:
        super().__init__()
        self.backbone, self.pairs = backbone, pairs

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

    def begin_step(self, step: int) -> None:
        pass

    def parameter_groups(self) -> list[dict[str, Any]]:
        embedding = self.backbone.model.embed_tokens.weight
        others = [parameter for parameter in self.parameters() if parameter is not embedding]
        # Rare tokens get noisy updates, which would blur what tells them apart.
        return [{"params": others}, {"params": [embedding], "lr_share": 0.3}]

    def flops_per_token(self, context: int) -> None:
        pass

    def activation_checkpointing_enable(self) -> None:
        self.backbone.gradient_checkpointing_enable()

    def repeated_blocks(self) -> list[nn.Module]:
        return []

    def save_pretrained(self, save_directory: Path) -> None:
        self.backbone.save_pretrained(save_directory)


def pretrained_folder(config: TrainConfig | Values, tokenizer: Tokenizer) -> Path:
    """Return where `pretrain` puts the backbone for a `mone train` config."""
    return Path(_recipe(TrainConfig.view(config), tokenizer).out, "model")


def pretrain(config: TrainConfig | Values, tokenizer: Tokenizer) -> Path:
    """Return the folder of the backbone for a `mone train` config, pretraining it if need be.

    It is a run of its own in the cache, so it resumes, and the jobs of a sweep share it.
    """
    config = TrainConfig.view(config)
    recipe = _recipe(config, tokenizer)
    out, settings = Path(recipe.out), TinyBackbone.view(config.backbone, "backbone.")
    hooks = ModelHooks[TrainingConfig](
        lambda *_: Pretraining(tiny_model(settings, tokenizer), settings.pairs),
        lambda _: tokenizer,
        label="Pretraining the backbone",
    )
    print(f"The tiny backbone is pretrained once, in {out}", file=sys.stderr)
    with (
        writing(out.parent, "Set PROTEUS_MONE_CACHE to another folder."),
        FileLock(out.with_suffix(".lock")),
        torch.random.fork_rng(),
    ):
        train(recipe, hooks, alone=True)
    return out / "model"


def _recipe(config: TrainConfig, tokenizer: Tokenizer) -> TrainingConfig:
    """The cache's key is a hash of these values, so none may be added or retyped."""
    settings = TinyBackbone.view(config.backbone, "backbone.")
    data = config.data.replace(
        _target_=STORED_NAME,
        in_context=True,
        context=config.data.shortest_context,
        easy_samples=0,
        batch_size=settings.batch_size,
        micro_batch_size=settings.batch_size,
    )
    optimizer: Values = {"_target_": "torch.optim.AdamW", **settings.given_only("lr")}
    optimizer |= {"betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.0}
    optimizer |= {"warmup": 0.05, "final_lr_share": 0.0}
    recipe: Values = {"backbone": settings.given(), "data": data.given(), "optimizer": optimizer}
    recipe |= {"seed": settings.seed}
    key = json.dumps([RECIPE_VERSION, recipe, tokenizer.fingerprint], sort_keys=True)
    out = cache_folder(None) / "backbones" / hashlib.sha256(key.encode()).hexdigest()[:32]
    trainer = config.trainer.replace(max_steps=settings.steps, gradient_clip_val=1.0)
    return TrainingConfig.view(recipe).replace(
        out=str(out),
        trainer=trainer.replace(devices=1, num_nodes=1, strategy="auto", precision="32-true"),
        compile=False,
        logger={"name": "local"},
        checkpoint=config.checkpoint,
        activation_checkpointing=False,
    )
