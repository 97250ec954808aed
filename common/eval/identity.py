"""Hashes of all that a model's output depends on. Stored results and caches are found by them."""

import hashlib
import json

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from common.base.hashing import digest
from common.runs import upgrade

ABOUT_THE_FILE = ("_name_or_path", "transformers_version")


def weights_identity(module: nn.Module) -> str:
    """Hash every byte of a torch module's weights and stored buffers."""
    hashed = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        hashed.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        hashed.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def config_identity(config: PreTrainedConfig) -> str:
    """Hash a config of transformers, wherever it was loaded from."""
    settings = upgrade.hashed_model(json.loads(config.to_json_string(use_diff=False)))
    return digest({k: v for k, v in settings.items() if k not in ABOUT_THE_FILE})


def tokenizer_identity(tokenizer: PreTrainedTokenizerFast) -> str:
    """Hash a fast tokenizer of transformers."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    del definition["padding"], definition["truncation"]  # each call sets these anew
    return digest([definition, tokenizer.special_tokens_map, tokenizer.chat_template])


def model_identity(model: PreTrainedModel) -> str:
    """Hash all that the output of a model of transformers depends on."""
    return digest([weights_identity(model), config_identity(model.config)])
