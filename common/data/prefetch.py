"""Training batches that worker processes build ahead, while the device takes the earlier steps."""

import os
import signal
from collections.abc import Generator

import torch
from torch.utils.data import DataLoader, Dataset

from common.data.batches import Batch, Batches
from common.errors import STOP_SIGNALS, UserError


def built_ahead(batches: Batches, steps: range, workers: int) -> Generator[Batch, None, None]:
    """Yield what `batches.training(steps)` does. Close it to end the workers."""
    if not workers or not hasattr(os, "fork"):  # a source need not be picklable
        yield from batches.training(steps)
        return
    loader = DataLoader(
        _Steps(batches, steps),
        batch_size=None,
        num_workers=workers,
        collate_fn=lambda step: step,
        worker_init_fn=_leave_signals_to_the_parent,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # otherwise it would consume the global random state
    )
    for step in loader:
        if isinstance(step, UserError):
            raise step
        yield from step


class _Steps(Dataset[list[Batch] | UserError]):
    def __init__(self, batches: Batches, steps: range) -> None:
        self.batches, self.steps = batches, steps

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> list[Batch] | UserError:
        try:
            return list(self.batches.training(self.steps[index : index + 1]))
        except UserError as error:  # the loader would put a traceback into its message
            return error


def _leave_signals_to_the_parent(_: int) -> None:
    """Ignore stop signals in a worker, so that the parent can finish its step and save."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
