"""A cache on disk of what the memories see of a segment, where nothing trained acts on it.

A segment's file is named by a hash of its tokens and of all else that its activations depend on.
So runs that differ in their learning rate or their memory, and a run that resumes, share files.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common.errors import UserError
from common.files import written_aside
from common.hashing import digest
from mone.model.network import MoNe
from mone.model.state import checksum

FORMAT = 1  # part of each file's name
Inputs = dict[int, Tensor]  # by layer: [segments, T, hidden]


def require_cacheable(model: MoNe) -> None:
    """Refuse a model whose training changes the input of a memory."""
    settings, below = model.settings, [i for i in model.trained_layers() if i < model.layers[-1]]
    below = [i for i in below if model.adapters[str(i)].up]
    if settings.lookback:  # calibration freezes that layer's adapters
        below = [i for i in below if i != model.layers[0] - 1]
    if settings.read_while_writing or (settings.adapt_while_writing and below):
        raise UserError(
            "Activations cannot be cached, since trained parts act on the context.",
            "Set memory.read_while_writing=false and memory.adapt_while_writing=false, or "
            "activation_cache_gb=0.",
        )


class ActivationCache:
    """Once the folder exceeds `most_bytes`, the files that were used longest ago are deleted."""

    def __init__(self, model: MoNe, backbone: str, folder: Path, most_bytes: float) -> None:
        self.model, self.backbone, self.layers = model, backbone, model.layers
        self.folder, self.most_bytes = folder, most_bytes
        self.identity: str | None = None
        self.room = 0.0  # what may be added before the folder is measured again

    def __call__(
        self, compute: Callable[[Tensor, Tensor], Inputs], tokens: Tensor, positions: Tensor
    ) -> Inputs:
        """Return `compute(tokens, positions)`, both [segments, T], from the cache if it can."""
        device, rows = tokens.device, zip(tokens.tolist(), positions[:, 0].tolist(), strict=True)
        how = [self._identity(), device.type, torch.is_autocast_enabled(device.type)]
        paths = [self.folder / f"{digest([how, *row])}.safetensors" for row in rows]
        found = [self._read(path, device) for path in paths]
        if missing := [row for row, inputs in enumerate(found) if not inputs]:
            with torch.no_grad():
                computed = compute(tokens[missing], positions[missing])
            for place, row in enumerate(missing):
                found[row] = {layer: computed[layer][place] for layer in self.layers}
                self._write(paths[row], found[row])
        return {layer: torch.stack([inputs[layer] for inputs in found]) for layer in self.layers}

    def _identity(self) -> str:
        """Taken at the first use, when calibration has set the adapters that it freezes."""
        if self.identity is None:
            named = self.model.adapters.named_parameters()
            frozen = {name: x.detach().cpu() for name, x in named if not x.requires_grad}
            facts = [FORMAT, self.backbone, self.layers, str(self.model.backbone.dtype)]
            self.identity = checksum(frozen, {"facts": digest(facts)})
        return self.identity

    def _read(self, path: Path, device: torch.device) -> Inputs:
        """A file that is missing or damaged is computed again."""
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            os.utime(path)
            return {layer: file.get_tensor(str(layer)).to(device) for layer in self.layers}
        return {}

    def _write(self, path: Path, inputs: Inputs) -> None:
        size = sum(x.nbytes for x in inputs.values()) + 1024
        with suppress(OSError):  # a full disk only makes the run slower
            if size > self.room:
                self._make_room(size)
            if size <= self.room:
                with written_aside(path) as aside:
                    save_file({str(layer): x.cpu().clone() for layer, x in inputs.items()}, aside)
                self.room -= size

    def _make_room(self, size: int) -> None:
        """Leave a tenth of the limit free. That much is then added before the next measurement."""
        self.folder.mkdir(parents=True, exist_ok=True)
        files = sorted(
            (f.stat().st_mtime_ns, f.stat().st_size, f) for f in self.folder.glob("*.safetensors")
        )
        used, wanted = sum(file[1] for file in files), max(size, self.most_bytes / 10)
        for _, its_size, path in files:
            if used + wanted <= self.most_bytes:
                break
            path.unlink(missing_ok=True)
            used -= its_size
        self.room = min(wanted, self.most_bytes - used)
