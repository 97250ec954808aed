"""Safetensors files that carry a checksum of their content, so that any damage is found.

The library itself notices a file that is cut short, but not one with zeros in place of its data.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common.base.atomic import written_aside
from common.errors import first_line

CHECKSUM = "checksum"
Tensors = dict[str, Tensor]
Facts = dict[str, str]


class DamagedError(Exception):
    """A file is missing, cut short or changed. The caller refuses it, or computes it again."""


def checksum(tensors: Mapping[str, Tensor], facts: Mapping[str, str]) -> str:
    """Stored files depend on every detail of this hash."""
    digest = hashlib.sha256(repr(sorted(facts.items())).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def save_checked(tensors: Tensors, path: Path, facts: Facts | None = None) -> None:
    """Write the tensors, with `facts` and the checksum of both as the file's metadata."""
    facts = facts or {}
    save_file(tensors, path, facts | {CHECKSUM: checksum(tensors, facts)})


def load_checked(path: Path, required: bool = True) -> tuple[Tensors, Facts]:
    """Return the tensors, which are mapped from the file, and the facts.

    Args:
        required: False accepts a file without a checksum, as other programs write it.
    """
    try:
        with safe_open(path, "pt") as file:
            facts = dict(file.metadata() or {})
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise DamagedError(first_line(error)) from None
    stored = facts.pop(CHECKSUM, None)
    if (stored or required) and stored != checksum(tensors, facts):
        raise DamagedError("its checksum does not match")
    return tensors, facts


def add_checksums(folder: Path) -> None:
    """Rewrite the weights that a `save_pretrained` has just written, which takes no metadata."""
    for path in folder.glob("*.safetensors"):
        tensors, facts = load_checked(path, required=False)
        with written_aside(path) as aside:
            save_checked(tensors, aside, facts)
            _sort_metadata(aside)


def _sort_metadata(path: Path) -> None:
    """The library writes it in a random order, and equal weights should give equal files."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())


def has_damaged_weights(folder: Path) -> bool:
    try:
        for path in folder.glob("model*.safetensors"):
            load_checked(path, required=False)
    except DamagedError:
        return True
    return False
