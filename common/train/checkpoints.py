"""A run's checkpoints: written atomically, with the last two kept."""

import os
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from common.errors import UserError
from common.files import written_aside

KEPT = 2


def disk_bytes(trained: int) -> int:
    """Return what a run stores: checkpoints with two moments per weight, and the final model."""
    return (KEPT * 12 + 4) * trained


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's writes through the system's temporary folder, which may be another disk."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        with written_aside(Path(path)) as aside, aside.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # A full disk also keeps torch from closing its archive, which hides the cause.
                raise (
                    error.__context__ if isinstance(error.__context__, OSError) else error
                ) from None


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.ckpt"

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.ckpt"))
        return sorted(
            int(name) for name in names if name.isdecimal() and name == f"{int(name):08d}"
        )

    def newest(self) -> int:
        """Return the step of the newest whole checkpoint, or 0 for a run that has none yet."""
        steps = self.steps()
        for step in reversed(steps):
            if _is_whole(self.path(step)):
                return step
            print(f"{self.path(step)} is damaged, and is passed over.", file=sys.stderr)
        if steps:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged.",
                "Restore one from a copy, or delete them to train from the start.",
            )
        return 0

    def prune(self, step: int) -> None:
        """Delete old checkpoints, once that of `step` is safely written."""
        for old in [s for s in self.steps() if s <= step][:-KEPT]:
            self.path(old).unlink()
        for leftover in self.folder.glob(".step-*.ckpt*.partial"):  # of a save that was killed
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, EOFError, ValueError, NotImplementedError):
        return False
