"""A cache on disk of the activations that no trained part has acted on.

A segment's or question's file is named by a hash of its tokens and of all else that they depend on.
So later epochs, runs that differ in their learning rate, and a run that resumes share files.
"""

import os
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.checksums import DamagedError, checksum, load_checked, save_checked
from common.base.hashing import digest
from common.data.batches import NO_TOKEN
from common.errors import UserError
from common.eval.identity import model_identity
from common.runs import upgrade
from mone.model.network import Attachments, MoNe, Streams

FORMAT = 2  # part of each file's name
PADDING = 96  # the tokens of padding that cost as much as another pass through the layers


def frozen_depth(model: MoNe, writing: bool) -> int:
    """Return how many layers a segment or a question passes before training affects it."""
    trained = model.trained_layers()
    if not writing:
        return trained[0]
    depth = model.layers[0 if model.settings.read_while_writing else -1]
    if not model.settings.adapt_while_writing:
        return depth
    return min([depth, *(index for index in trained if model.adapters[index].up)])


def require_cacheable(model: MoNe, lookback: bool) -> None:
    will_freeze = lookback and model.layers[0] == 1
    if model.layers[-1] and not frozen_depth(model, writing=True) and not will_freeze:
        raise UserError(
            "Activations cannot be cached, since trained parts act on the context in layer 0.",
            "Set memory.read_while_writing=false and memory.adapt_while_writing=false, or "
            "activation_cache_gb=0.",
        )


class ActivationCache:
    """Once the folder exceeds `most_bytes`, the files that were used longest ago are deleted."""

    def __init__(self, model: MoNe, backbone: str, folder: Path, most_bytes: float) -> None:
        self.model = model
        self.backbone = [backbone, model_identity(model.backbone)]
        self.folder = folder
        self.most_bytes = most_bytes
        self.identities: dict[tuple[int, ...], str] = {}
        self.free_bytes = 0.0  # what may be added before the folder is measured again

    def frozen_streams(
        self, tokens: Tensor, positions: Tensor, attachments: Attachments, writing: bool
    ) -> Streams:
        """`tokens` [rows, T] is padded on the right with `NO_TOKEN`, whose activations are zero."""
        if not (depth := frozen_depth(self.model, writing)):
            return {}
        layers = [*(index for index in self.model.layers if index < depth), depth]
        positions = positions.expand_as(tokens)
        device = tokens.device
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
                computed = self.model.run_layers(
                    tokens[taken], positions[taken], attachments, depth
                )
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
            settings = upgrade.hashed_memory(self.model.settings.to_dict())
            facts = [FORMAT, self.backbone, settings, layers, str(self.model.backbone.dtype)]
            self.identities[key] = checksum(frozen, {"facts": digest(facts)})
        return self.identities[key]

    def _read(self, path: Path, layers: list[int], device: torch.device) -> Streams:
        """A file that is missing or damaged is computed again."""
        with suppress(OSError, DamagedError):
            tensors, _ = load_checked(path)
            os.utime(path)
            return {layer: tensors[str(layer)].to(device) for layer in layers}
        return {}

    def _write(self, path: Path, inputs: Streams) -> None:
        size = sum(x.nbytes for x in inputs.values()) + 1024
        with suppress(OSError, SafetensorError):  # a full disk only makes the run slower
            if size > self.free_bytes:
                self._make_room(size)
            if size <= self.free_bytes:
                # Not `written_aside`, which lists the folder and waits for the disk each time.
                aside = path.with_stem(f"{os.getpid()}-unfinished")
                save_checked({str(layer): x.cpu().clone() for layer, x in inputs.items()}, aside)
                aside.replace(path)
                self.free_bytes -= size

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
        self.free_bytes = min(wanted, self.most_bytes - used)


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
