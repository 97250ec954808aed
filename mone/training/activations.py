"""A cache on disk of the activations that no trained part has acted on.

A segment's or question's file is named by a hash of its tokens and of all else that they depend on.
So later epochs, runs that differ in their learning rate, and a run that resumes share files.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.checksums import DamagedError, checksum, load_checked, save_checked
from common.base.hashing import digest, model_identity
from common.data.batches import NO_TOKEN
from common.errors import UserError
from mone.model.network import MoNe

FORMAT = 2  # part of each file's name
PADDING = 96  # the tokens of padding that cost as much as another pass through the layers
Inputs = dict[int, Tensor]  # by layer: [rows, T, hidden]


def require_cacheable(model: MoNe) -> None:
    will_freeze = model.settings.lookback and model.layers[0] == 1
    if model.layers[-1] and not model.frozen_depth(writing=True) and not will_freeze:
        raise UserError(
            "Activations cannot be cached, since trained parts act on the context in layer 0.",
            "Set memory.read_while_writing=false and memory.adapt_while_writing=false, or "
            "activation_cache_gb=0.",
        )


class ActivationCache:
    """Once the folder exceeds `most_bytes`, the files that were used longest ago are deleted."""

    def __init__(self, model: MoNe, backbone: str, folder: Path, most_bytes: float) -> None:
        self.model, self.backbone = model, [backbone, model_identity(model.backbone)]
        self.folder, self.most_bytes = folder, most_bytes
        self.identities: dict[tuple[int, ...], str] = {}
        self.room = 0.0  # what may be added before the folder is measured again

    def __call__(
        self,
        compute: Callable[[Tensor, Tensor], Inputs],
        tokens: Tensor,
        positions: Tensor,
        layers: list[int] | None = None,
    ) -> Inputs:
        """Return those `layers` of `compute(tokens, positions)`, from the cache if it can.

        Args:
            tokens: [rows, T], padded on the right with `NO_TOKEN`, whose activations are zero.
        """
        device, layers = tokens.device, layers or self.model.layers
        # A row of nothing but padding is run as one token.
        rows = [[token for token in row if token != NO_TOKEN] or [0] for row in tokens.tolist()]
        how = [self._identity(layers), device.type, torch.is_autocast_enabled(device.type)]
        names = (digest([how, *row]) for row in zip(rows, positions[:, 0].tolist(), strict=True))
        paths = [self.folder / f"{name}.safetensors" for name in names]
        found = {path: self._read(path, layers, device) for path in paths}
        missing = {path: row for row, path in enumerate(paths) if not found[path]}
        for group in _of_like_length({row: len(rows[row]) for row in missing.values()}):
            taken = group, slice(len(rows[group[0]]))
            with torch.no_grad():
                computed = compute(tokens[taken].clamp(min=0), positions[taken])
            for place, row in enumerate(group):
                found[paths[row]] = {i: computed[i][place, : len(rows[row])] for i in layers}
                self._write(paths[row], found[paths[row]])
        padded = {i: pad_sequence([found[path][i] for path in paths], True) for i in layers}
        return {i: F.pad(x, (0, 0, 0, tokens.shape[1] - x.shape[1])) for i, x in padded.items()}

    def _identity(self, layers: list[int]) -> str:
        """Hash the frozen weights. This is done at first use, after calibration has set them."""
        if (key := tuple(layers)) not in self.identities:
            named = self.model.adapters.named_parameters()
            frozen = {name: x.detach().cpu() for name, x in named if not x.requires_grad}
            settings, dtype = asdict(self.model.settings), str(self.model.backbone.dtype)
            facts = [FORMAT, self.backbone, settings, layers, dtype]
            self.identities[key] = checksum(frozen, {"facts": digest(facts)})
        return self.identities[key]

    def _read(self, path: Path, layers: list[int], device: torch.device) -> Inputs:
        """A file that is missing or damaged is computed again."""
        with suppress(OSError, DamagedError):
            tensors, _ = load_checked(path)
            os.utime(path)
            return {layer: tensors[str(layer)].to(device) for layer in layers}
        return {}

    def _write(self, path: Path, inputs: Inputs) -> None:
        size = sum(x.nbytes for x in inputs.values()) + 1024
        with suppress(OSError, SafetensorError):  # a full disk only makes the run slower
            if size > self.room:
                self._make_room(size)
            if size <= self.room:
                # Not `written_aside`, which lists the folder and waits for the disk each time.
                aside = path.with_stem(f"{os.getpid()}-unfinished")
                save_checked({str(layer): x.cpu().clone() for layer, x in inputs.items()}, aside)
                aside.replace(path)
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


def _of_like_length(lengths: dict[int, int]) -> list[list[int]]:
    """Group rows, each group's longest first, so that little padding is computed."""
    groups: list[list[int]] = []
    for row in sorted(lengths, key=lengths.__getitem__, reverse=True):
        if (
            not groups
            or sum(lengths[groups[-1][0]] - lengths[r] for r in [*groups[-1], row]) > PADDING
        ):
            groups.append([])
        groups[-1].append(row)
    return groups
