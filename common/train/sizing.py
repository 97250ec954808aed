"""`auto` for the micro-batch and for activation checkpointing: what fits a GPU's memory."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Generic, NamedTuple

from common.base.device import shapes_only
from common.config.training import TrainingConfig
from common.data.batches import Batches
from common.data.tokenizer import Tokenizer
from common.train.footprint import Footprint, can_defer_reduction
from common.train.hooks import Config, Model, ModelHooks
from common.train.parallelize import parallelize

# The rest is for what the estimate leaves out: the allocator, kernels' workspaces, DDP's buckets.
USABLE = 0.8


class Sizing(NamedTuple):
    micro_batch_size: int
    activation_checkpointing: bool

    def describe(self) -> str:
        how = "with" if self.activation_checkpointing else "without"
        return f"micro-batches of {self.micro_batch_size}, {how} activation checkpointing"


def shape_of(
    hooks: ModelHooks[Config, Model], tokenizer: Tokenizer, checkpointing: bool = False
) -> Model:
    """Return the model on the meta device."""
    with shapes_only():
        model = hooks.build_model(tokenizer)
    return parallelize(model, checkpointing)


@dataclass(frozen=True)
class Sizer(Generic[Config, Model]):
    """Estimates what each device holds in a training, and settles the keys that are `auto`."""

    hooks: ModelHooks[Config, Model]
    tokenizer: Tokenizer
    batches: Batches
    capacity: int | None  # a GPU's memory in bytes, or None for a CPU
    mixed: bool  # it trains under autocast to bfloat16
    _shapes: dict[bool, Model] = field(default_factory=dict)

    @property
    def shards(self) -> int:
        return self.batches.world_size if self.hooks.config.trainer.strategy == "fsdp" else 1

    @property
    def sequences(self) -> int:
        """The number of sequences per device and step."""
        return self.batches.batch_size // self.batches.world_size

    def shape(self, checkpointing: bool = False) -> Model:
        if checkpointing not in self._shapes:
            self._shapes[checkpointing] = shape_of(self.hooks, self.tokenizer, checkpointing)
        return self._shapes[checkpointing]

    def footprint(self, sizing: Sizing) -> Footprint:
        shape = self.shape(sizing.activation_checkpointing)
        activations = self.hooks.activation_bytes(shape, sizing.micro_batch_size, self.mixed)
        accumulates = sizing.micro_batch_size < self.sequences
        defers = accumulates and can_defer_reduction(shape, self.capacity)
        return Footprint.of(shape, self.shards, activations, defers)

    def choose(self) -> Sizing:
        def needed(sizing: Sizing) -> int | None:
            footprint = self.footprint(sizing)
            return sum(footprint) if footprint.activations else None

        filling = self.shape().filling_batch()
        return choose_sizing(self.hooks.config, self.sequences, self.capacity, needed, filling)


def choose_sizing(
    config: TrainingConfig,
    sequences: int,
    capacity: int | None,
    needed: Callable[[Sizing], int | None],
    filling: int = 1,
) -> Sizing:
    """Checkpoint only if a GPU-filling micro-batch needs it, then take the largest that fits.

    Args:
        sequences: the number of sequences per device and step.
        capacity: the device's memory in bytes. With None, `auto` minimizes memory.
        needed: estimates the bytes of a choice, or gives None if it cannot.
        filling: the sequences that the model's kernels need to keep a GPU busy.
    """

    @cache
    def fits(micro_batch_size: int, checkpointing: bool) -> bool:
        size = capacity and needed(Sizing(micro_batch_size, checkpointing))
        return bool(capacity and size and size <= USABLE * capacity)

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
