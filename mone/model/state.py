"""A written memory, and its file."""

import os
from collections import defaultdict, namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from common.base.atomic import writing, written_aside
from common.base.checksums import DamagedError, load_checked, save_checked
from common.base.files import require_format, rereadable
from common.errors import UserError
from mone.model.kind import LayerState

MEMORY_FORMAT = 1
KIND = "mone-memory"


@dataclass(frozen=True, eq=False)
class Memory:
    """Each layer's state, and counts. It never changes."""

    state: dict[int, LayerState]  # by layer, each of one row
    tokens: int
    segments: int
    model: str  # the fingerprint of the model that wrote it
    backbone: str

    def save(self, path: str | Path) -> None:
        """Write a new file, or replace an earlier memory file."""
        tensors = {
            f"{layer}.{name}": tensor.detach().cpu().contiguous()
            for layer, fast in self.state.items()
            for name, tensor in fast._asdict().items()
        }
        metadata = {"kind": KIND, "format": str(MEMORY_FORMAT), "model": self.model}
        metadata |= {"backbone": self.backbone}
        metadata |= {"tokens": str(self.tokens), "segments": str(self.segments)}
        target = Path(path).expanduser()
        require_replaceable(target)
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with written_aside(target) as aside:
                save_checked(tensors, aside, metadata)

    @classmethod
    def open(cls, path: str | Path) -> "Memory":
        fix = "Give a file that `mone write` made, or write it again."
        try:
            with rereadable(Path(path).expanduser()) as source:
                stored, metadata = load_checked(source, required=is_memory_file(source))
                tensors = {key: tensor.clone() for key, tensor in stored.items()}
        except DamagedError as error:
            raise UserError(f"{path} is missing or damaged: {error}.", fix) from None
        if metadata.get("kind") != KIND:
            raise UserError(f"{path} is not a memory file.", fix)
        version = metadata.get("format", "")
        require_format(path, int(version) if version.isdecimal() else version, MEMORY_FORMAT)
        layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            layer, _, name = key.partition(".")
            layers[int(layer)][name] = tensor
        # Its model's `Reader.adopt` gives them the type and the order of their kind.
        state = {i: namedtuple("Stored", own)(**own) for i, own in sorted(layers.items())}
        counts = int(metadata["tokens"]), int(metadata["segments"])
        return cls(state, *counts, metadata["model"], metadata["backbone"])


def mapped(
    function: Callable[..., Tensor], *states: dict[int, LayerState]
) -> dict[int, LayerState]:
    """Call `function` on the tensors of each name in `states`. The result is like the first."""
    return {
        layer: first._make(
            function(*(getattr(state[layer], name) for state in states)) for name in first._fields
        )
        for layer, first in states[0].items()
    }


def require_replaceable(path: Path) -> None:
    """Refuse a path that exists, unless it is a memory file or an empty file such as mkstemp's."""
    if os.path.lexists(path) and not (
        is_memory_file(path)
        or (path.is_file() and not path.is_symlink() and not path.stat().st_size)
    ):
        raise UserError(
            f"{path} exists, and is not a memory file or is a damaged one.",
            "Choose another out=, or delete it.",
        )


def is_memory_file(path: Path) -> bool:
    if not os.path.isfile(path):  # noqa: PTH113, and opening a pipe would wait for its writer
        return False
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("kind") == KIND
    except (OSError, SafetensorError):
        return False
