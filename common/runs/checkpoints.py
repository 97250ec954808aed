"""A run's checkpoints. The last two are kept, and those of `checkpoint.keep_every`."""

import pickle
import shutil
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from common.base.files import require_format
from common.errors import UserError

KEPT = 2
CHECKPOINT_FORMAT = 1


def disk_bytes(trained: int, milestones: int = 0) -> int:
    """Return what a run stores: checkpoints with two moments per weight, and the final model."""
    return ((KEPT + milestones) * 12 + 4) * trained


class Checkpoints:
    """The checkpoints in a folder.

    Args:
        verify: False takes every file to be intact. Of a job's ranks, only the first verifies.
    """

    def __init__(self, folder: Path, verify: bool = True) -> None:
        self.folder, self.verify = folder, verify
        self._whole: set[tuple[int, ...]] = set()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.ckpt"

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.ckpt"))
        return sorted(
            int(name) for name in names if name.isdecimal() and name == f"{int(name):08d}"
        )

    def newest(self) -> int:
        """Return the step of the newest intact checkpoint, or 0 if the run has none yet."""
        steps = self.steps()
        for step in reversed(steps):
            if not self.verify or self._is_whole(self.path(step)):
                return step
            print(f"{self.path(step)} is damaged, and is skipped.", file=sys.stderr)
        if steps:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged.",
                "Restore one from a copy, or delete them to train from the start.",
            )
        return 0

    def _is_whole(self, path: Path) -> bool:
        """The check reads gigabytes, so it is not repeated for a file that has not changed."""
        try:
            facts = path.stat()
        except OSError:
            return False
        version = (facts.st_ino, facts.st_size, facts.st_ctime_ns)
        if version in self._whole or _is_whole(path):
            self._whole.add(version)
        return version in self._whole

    def prune(self, step: int, keep_every: Collection[int] = ()) -> None:
        """Delete old checkpoints, once that of `step` is safely written."""
        for old in [s for s in self.steps() if s <= step][:-KEPT]:
            if all(old % every for every in keep_every):
                self.path(old).unlink()
        for leftover in self.folder.glob(".step-*.ckpt*.partial"):  # of a save that was killed
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()


def map_checkpoint(path: str | Path) -> dict[str, Any]:
    """Map a checkpoint into memory. Only tensors and plain values are accepted, so no code runs.

    A tensor is read when it is used, and the processes of one node share its pages.
    """
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def read_checkpoint(path: Path, verify: bool = True) -> dict[str, Any]:
    """Map a checkpoint, or refuse it. `verify` reads the whole file, to compare its checksums."""
    try:
        saved = (not verify or _is_whole(path)) and map_checkpoint(path)
    except (pickle.UnpicklingError, RuntimeError):
        saved = None
    if not isinstance(saved, dict) or not {"state_dict", "global_step"} <= saved.keys():
        raise UserError(
            f"{path} is damaged, or is not a proteus-mone checkpoint.",
            "Restore it from a copy, or choose another.",
        )
    require_format(path, saved.get("format"), CHECKPOINT_FORMAT)
    return saved


def weights_in(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return the checkpoint's trained weights, under their names in the model."""
    weights = checkpoint["state_dict"]
    return {key.removeprefix("model."): tensor for key, tensor in weights.items()}


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, NotImplementedError):
        return False
