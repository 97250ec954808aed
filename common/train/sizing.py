"""`auto` for the micro-batch and for activation checkpointing: what fits a GPU's memory."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from common.config.training import TrainingConfig

# The rest is for what the estimate leaves out: the allocator, kernels' workspaces, DDP's buckets.
USABLE = 0.8


class Sizing(NamedTuple):
    micro_batch_size: int
    activation_checkpointing: bool

    def describe(self) -> str:
        how = "with" if self.activation_checkpointing else "without"
        return f"micro-batches of {self.micro_batch_size}, {how} activation checkpointing"


def choose_sizing(
    config: TrainingConfig,
    sequences: int,
    room: int | None,
    needed: Callable[[Sizing], int | None],
    filling: int = 1,
) -> Sizing:
    """Checkpoint only if a GPU-filling micro-batch needs it, then take the largest that fits.

    Args:
        sequences: the number of sequences per device and step.
        room: the device's memory in bytes. With None, `auto` minimizes memory.
        needed: estimates the bytes of a choice, or gives None if it cannot.
        filling: the sequences that the model's kernels need to keep a GPU busy.
    """

    @cache
    def fits(*choice: object) -> bool:
        size = room and needed(Sizing._make(choice))
        return bool(room and size and size <= USABLE * room)

    is_free = config.data.micro_batch_limit == "auto"
    limit = sequences if is_free else min(sequences, config.data.micro_batch_size)
    sizes = [size for size in range(1, limit + 1) if sequences % size == 0]
    sizes = sizes if is_free else sizes[-1:]
    checkpointing = config.activation_checkpointing
    if config.checkpointing == "auto":
        wanted = max((size for size in sizes if size <= filling), default=sizes[0])
        checkpointing = not fits(wanted, False)
    fitting = bisect_left(sizes, True, lo=1, key=lambda size: not fits(size, checkpointing))
    return Sizing(sizes[fitting - 1], checkpointing)
