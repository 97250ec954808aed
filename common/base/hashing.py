"""Hashes that, unlike Python's, are the same in every process. Stored data depends on them."""

import hashlib
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def stable_hash(text: str) -> int:
    """Return 64 bits."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def digest(value: object) -> str:
    """Return 32 hexadecimal digits for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def weights_fingerprint(model: "nn.Module") -> str:
    """Hash a sample of every weight. A MoNe model stores this, to know its backbone again."""
    hashed = hashlib.sha256()
    for tensor in model.parameters():
        sample = tensor.detach().flatten()[:: 1 + tensor.numel() // 1024]
        hashed.update(sample.float().cpu().contiguous().numpy().tobytes())
    return hashed.hexdigest()
