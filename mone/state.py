"""A written memory, and its file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common.errors import UserError, first_line
from common.files import require_format, written_aside
from mone.memory import FastWeights

MEMORY_FORMAT = 1
KIND = "mone-memory"


@dataclass(frozen=True, eq=False)
class Memory:
    """Fast weights, their velocity and counts. It holds none of the text, and never changes."""

    state: dict[int, FastWeights]  # by layer, each [1, H, 3, D, D]
    tokens: int
    segments: int
    model: str  # the fingerprint of the model that wrote it
    backbone: str

    def save(self, path: str | Path) -> None:
        tensors = {
            f"{layer}.{name}": tensor.detach().cpu().contiguous()
            for layer, fast in self.state.items()
            for name, tensor in fast._asdict().items()
        }
        metadata = {"kind": KIND, "format": str(MEMORY_FORMAT), "model": self.model}
        metadata |= {"backbone": self.backbone}
        metadata |= {"tokens": str(self.tokens), "segments": str(self.segments)}
        target = Path(path).expanduser()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with written_aside(target) as aside:
                save_file(tensors, aside, metadata | {"checksum": checksum(tensors, metadata)})
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{path} cannot be written: {first_line(error)}.", "Choose another out=."
            ) from None

    @classmethod
    def open(cls, path: str | Path) -> "Memory":
        fix = "Give a file that `mone write` made, or write it again."
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                metadata = dict(file.metadata() or {})
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path} is missing or damaged: {first_line(error)}.", fix) from None
        if metadata.get("kind") != KIND:
            raise UserError(f"{path} is not a memory file.", fix)
        version = metadata.get("format", "")
        require_format(path, int(version) if version.isdecimal() else version, MEMORY_FORMAT)
        if metadata.pop("checksum", None) != checksum(tensors, metadata):
            raise UserError(f"{path} is damaged: its checksum does not match.", fix)
        layers = sorted({int(key.partition(".")[0]) for key in tensors})
        state = {i: FastWeights(tensors[f"{i}.weights"], tensors[f"{i}.velocity"]) for i in layers}
        counts = int(metadata["tokens"]), int(metadata["segments"])
        return cls(state, *counts, metadata["model"], metadata["backbone"])


def is_memory_file(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("kind") == KIND
    except (OSError, SafetensorError):
        return False


def checksum(tensors: dict[str, Tensor], facts: dict[str, str]) -> str:
    digest = hashlib.sha256(repr(sorted(facts.items())).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {list(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()
