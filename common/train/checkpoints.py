"""Writing a checkpoint atomically."""

import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from common.base.atomic import written_aside
from common.runs.checkpoints import KEPT, Checkpoints, disk_bytes

__all__ = ["KEPT", "AtomicCheckpointIO", "Checkpoints", "disk_bytes"]


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writer uses the system's temporary folder, which may be on another disk."""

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
