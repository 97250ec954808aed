"""Hashes that, unlike Python's, are the same in every process. Stored data depends on them."""

import hashlib
import json
from typing import Any

ABOUT_THE_FILE = ("_name_or_path", "transformers_version")


def stable_hash(text: str) -> int:
    """Return 64 bits."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def digest(value: Any) -> str:
    """Return 32 hexadecimal digits for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def weights_fingerprint(model: Any) -> str:
    """Hash a sample of every weight. A MoNe model stores this, to know its backbone again."""
    hashed = hashlib.sha256()
    for tensor in model.parameters():
        sample = tensor.detach().flatten()[:: 1 + tensor.numel() // 1024]
        hashed.update(sample.float().cpu().contiguous().numpy().tobytes())
    return hashed.hexdigest()


def weights_identity(module: Any) -> str:
    """Hash every byte of a torch module's weights and stored buffers."""
    import torch

    hashed = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        hashed.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        hashed.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def config_identity(config: Any) -> str:
    """Hash a config of transformers, wherever it was loaded from."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return digest({k: v for k, v in settings.items() if k not in ABOUT_THE_FILE})


def tokenizer_identity(tokenizer: Any) -> str:
    """Hash a fast tokenizer of transformers."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    del definition["padding"], definition["truncation"]  # each call sets these anew
    return digest([definition, tokenizer.special_tokens_map, tokenizer.chat_template])


def model_identity(model: Any) -> str:
    """Hash all that the output of a model of transformers depends on."""
    return digest([weights_identity(model), config_identity(model.config)])
