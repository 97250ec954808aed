"""What a run records of its origin: the code that made it, and the tokens it validates on."""

import hashlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np

from common.base.loss import IGNORED
from common.base.versions import __version__
from common.data.source import Part, Source
from common.data.tokenizer import Tokenizer

PACKAGES = ("torch", "lightning", "transformers", "datasets", "hydra-core")


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "python": platform.python_version(),
        "proteus-mone": __version__,
    }
    for package in PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found


def commit() -> str | None:
    """Return this checkout's commit, marked if it has changes, or None for an installed copy."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    except OSError:
        return None
    return result.stdout.strip() or None


def validation(source: Source, tokenizer: Tokenizer) -> str:
    """Hash each part's weight and scored tokens, so that reports compare only like with like."""
    hashed = hashlib.sha256(tokenizer.fingerprint.encode())
    for part, share in source.parts().values() or [Part(source, 1.0)]:
        hashed.update(f"{share:.9f}".encode())
        for index in range(part.validation_samples):
            targets = np.asarray(part.validation_sample(index).targets, np.int64)
            hashed.update(targets[targets != IGNORED].tobytes())
    return hashed.hexdigest()[:32]
