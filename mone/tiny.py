"""`backbone=tiny`: a small Qwen2, pretrained on the spot so that MoNe runs with no download.

A pretrained model can recall in context, and MoNe builds on that. From a random start, a small one
takes far longer than minutes to learn it. So this one starts with the circuit for it, and then
learns the tasks in context, and to copy any run of tokens.
"""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from filelock import FileLock
from torch import Tensor, nn
from transformers import Qwen2Config, Qwen2ForCausalLM

from common.data.niah_fwe import NiahFwe
from common.data.source import Sample
from common.data.token_cache import cache_folder
from common.data.tokenizer import Parts, Tokenizer
from common.errors import UserError, require_number
from common.loss import IGNORED, Score, score_targets
from common.tasks.ruler import NOISE_WORD, Ruler
from common.tasks.wording import WORDINGS
from common.tasks.words import MOST_CODED_WORDS, coded_words, filler_words, key_words
from common.train.loop import Method, train

# Part of the cache's key: raise it when pretraining changes.
RECIPE_VERSION = 1
WINDOW = 8192
COPIED = 12
ROPE_BASE = 1e6


def tiny_tokenizer(ruler: Ruler) -> Tokenizer:
    """One token for each word and value of the tasks, and bytes for any other text."""
    low, high = ruler.values
    values = map(str, range(low, high + 1)) if high - low < 4096 else ()
    sentences = " ".join(WORDINGS[ruler.wording]).split()
    words = [NOISE_WORD, *filter(str.isalpha, sentences), *filler_words(), *values]
    words += [*coded_words(ruler.fwe_pool or 0), *key_words()[: ruler.keys or 0]]
    plain = Tokenizer("bytes")
    vocabulary = plain.backend.get_vocab()
    for word in words:
        vocabulary.setdefault(f"Ġ{word}", len(vocabulary))  # Ġ is the byte-level space
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], ignore_merges=True))
    # Each word gets one space before it, so it is the same token wherever it stands.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split("\n", "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([plain.end_token])
    return Tokenizer("tiny", Parts(backend, plain.end_token))


def tiny_model(settings: dict[str, Any], tokenizer: Tokenizer) -> Qwen2ForCausalLM:
    for key in ("hidden_size", "num_hidden_layers", "num_heads", "steps", "batch_size"):
        require_number(f"backbone.{key}", settings[key], whole=True, at_least=1)
    require_number("backbone.lr", settings["lr"], above=0)
    hidden, heads = settings["hidden_size"], settings["num_heads"]
    if hidden % (2 * heads):
        raise UserError(f"backbone.hidden_size={hidden} must be a multiple of {2 * heads}.")
    config = Qwen2Config(
        vocab_size=tokenizer.vocab_size,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=settings["num_hidden_layers"],
        num_attention_heads=heads,
        num_key_value_heads=heads,
        max_position_embeddings=WINDOW,
        initializer_range=0.05,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_BASE},
        tie_word_embeddings=True,
        eos_token_id=tokenizer.end_id,
    )
    model = Qwen2ForCausalLM(config)
    _start_embeddings(model.model.embed_tokens.weight, tokenizer)
    _start_as_induction_circuit(model.model)
    return model


@torch.no_grad()
def _start_embeddings(weight: Tensor, tokenizer: Tokenizer) -> None:
    """Give words of one kind a shared direction, as a real model's numbers have."""
    nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
    ids = {
        token.removeprefix("Ġ"): i for token, i in tokenizer.backend.get_vocab().items() if i > 255
    }
    coded = coded_words(MOST_CODED_WORDS)
    kinds = (coded, filler_words(), key_words(), [word for word in ids if word.isdecimal()])
    basis = nn.init.orthogonal_(torch.empty(len(kinds) + len(coded), weight.shape[1]))
    directions, distinct = basis.split([len(kinds), len(coded)])
    weight -= weight @ directions.T @ directions
    for word, vector in zip(coded, distinct, strict=True):
        if word in ids:
            weight[ids[word]] = vector
    for direction, words in zip(directions, kinds, strict=True):
        weight[[ids[word] for word in words if word in ids]] += 0.5 * direction


@torch.no_grad()
def _start_as_induction_circuit(decoder: Any) -> None:
    """Have the first layer show each token's predecessor, and the last copy what followed it."""
    first, last = decoder.layers[0].self_attn, decoder.layers[-1].self_attn
    hidden, half = decoder.config.hidden_size, first.head_dim // 2

    # Constant queries and keys on the fastest rotary pairs, one step out of phase.
    frequency = ROPE_BASE ** -(torch.arange(half) / half)
    length = 3 * first.head_dim**0.25 * (frequency > 0.04)
    first.q_proj.bias.view(-1, 2, half)[:, 0] = length
    first.k_proj.bias.view(-1, 2, half)[:] = length * torch.stack(
        [frequency.cos(), frequency.sin()]
    )
    first.q_proj.weight.mul_(0.1)
    first.k_proj.weight.mul_(0.1)
    rotation = nn.init.orthogonal_(torch.empty(hidden, hidden))
    nn.init.eye_(first.v_proj.weight)
    first.o_proj.weight.copy_(rotation * hidden**-0.5)

    nn.init.eye_(last.q_proj.weight).mul_(1.5)
    last.k_proj.weight.copy_(1.5 * rotation.T)
    nn.init.eye_(last.v_proj.weight)
    nn.init.eye_(last.o_proj.weight).mul_(0.3)
    for layer in decoder.layers:
        layer.mlp.down_proj.weight.mul_(0.1)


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
    def __init__(self, backbone: Qwen2ForCausalLM) -> None:
        super().__init__()
        self.backbone = backbone

    def score(self, input_ids: Tensor, targets: Tensor) -> Score:
        asked = targets != IGNORED
        hidden = self.backbone.model(input_ids, use_cache=False).last_hidden_state[asked]
        return score_targets(hidden[None], self.backbone.lm_head, targets[asked][None])

    def begin_step(self, step: int) -> None:
        pass

    def parameter_groups(self) -> list[dict[str, Any]]:
        embedding = self.backbone.model.embed_tokens.weight
        others = [parameter for parameter in self.parameters() if parameter is not embedding]
        # Rare tokens get noisy updates, which would blur what tells them apart.
        return [{"params": others}, {"params": [embedding], "lr_share": 0.3}]

    def flops_per_token(self, context: int) -> None:
        pass

    def repeated_blocks(self) -> list[nn.Module]:
        return []

    def save_pretrained(self, save_directory: Path) -> None:
        self.backbone.save_pretrained(save_directory)


def pretrain(config: dict[str, Any], tokenizer: Tokenizer) -> Path:
    """Return the folder of the backbone for a `mone train` config, pretraining it if need be.

    It is a run of its own in the cache, so it resumes, and the jobs of a sweep share it.
    """
    settings = config["backbone"]
    data = config["data"] | {"_target_": f"{__name__}.PretrainingData", "in_context": True}
    data |= {"context": config["data"]["min_context"], "easy_samples": 0}
    data |= dict.fromkeys(("batch_size", "micro_batch_size"), settings["batch_size"])
    optimizer = {"_target_": "torch.optim.AdamW", "lr": settings["lr"], "betas": [0.9, 0.95]}
    optimizer |= {"eps": 1e-8, "weight_decay": 0.0, "warmup": 0.05, "final_lr_share": 0.0}
    recipe = {"backbone": settings, "data": data, "optimizer": optimizer, "seed": settings["seed"]}
    key = json.dumps([RECIPE_VERSION, recipe, tokenizer.fingerprint], sort_keys=True)
    out = cache_folder(None) / "backbones" / hashlib.sha256(key.encode()).hexdigest()[:32]
    trainer = config["trainer"] | {"max_steps": settings["steps"], "gradient_clip_val": 1.0}
    trainer |= {"devices": 1, "num_nodes": 1, "strategy": "auto", "precision": "32-true"}
    recipe |= {"out": str(out), "trainer": trainer, "compile": False, "logger": {"name": "local"}}
    recipe |= {"checkpoint": config["checkpoint"], "activation_checkpointing": False}
    out.parent.mkdir(parents=True, exist_ok=True)
    print(f"The tiny backbone is pretrained once, in {out}", file=sys.stderr)
    with FileLock(out.with_suffix(".lock")), torch.random.fork_rng():
        train(
            recipe,
            Method(lambda *_: Pretraining(tiny_model(settings, tokenizer)), lambda _: tokenizer),
        )
    return out / "model"
