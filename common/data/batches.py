"""One global order of samples, sliced by step, rank and micro-batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.loss import IGNORED
from common.data.source import Sample, Source
from common.errors import UserError

NO_TOKEN = -1


class Batch(NamedTuple):
    """Samples, padded on the right."""

    input_ids: Tensor  # [B, T]
    targets: Tensor  # [B, T]
    context: Tensor | None = None  # [B, N], padded with NO_TOKEN
    step_targets: int = 0  # in training: the targets of the whole step, over all ranks
    arguments: Mapping[str, object] | None = None  # for `score`, from its `host_arguments`
    padding: int = 0  # how many of `input_ids` only fill their row

    @property
    def tensors(self) -> list[Tensor]:
        """The arguments of a model's `score`."""
        return [x for x in (self.input_ids, self.targets, self.context) if x is not None]

    @property
    def tokens(self) -> int:
        """The real tokens of the inputs and of the contexts."""
        written = 0 if self.context is None else int((self.context != NO_TOKEN).sum())
        return self.input_ids.numel() - self.padding + written


@dataclass(frozen=True)
class Batches:
    """Step `s` trains on samples `s * batch_size` onward, on any number of devices."""

    source: Source
    _: KW_ONLY
    seed: int
    batch_size: int
    micro_batch_limit: int
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        if self.batch_size % self.world_size:
            raise UserError(
                f"data.batch_size={self.batch_size} does not split over {self.world_size} devices.",
                "Make it a multiple of trainer.devices x trainer.num_nodes.",
            )

    @property
    def micro_batch_size(self) -> int:
        """The largest size within the limit that divides a rank's share of a step."""
        share = self.batch_size // self.world_size
        return next(n for n in range(min(share, self.micro_batch_limit), 0, -1) if share % n == 0)

    @property
    def accumulation(self) -> int:
        return self.batch_size // self.world_size // self.micro_batch_size

    def training(self, steps: range) -> Iterator[Batch]:
        size = self.micro_batch_size
        for step in steps:
            indices = range(step * self.batch_size, (step + 1) * self.batch_size)
            count = sum(self.source.target_count(self.seed, index) for index in indices)
            ours = indices[self.rank :: self.world_size]
            samples = [self.source.train_sample(self.seed, index) for index in ours]
            if 1 < size < len(samples):  # so that a micro-batch has little padding
                samples.sort(key=lambda s: len(s.input_ids if s.context is None else s.context))
            for first in range(0, len(samples), size):
                yield _collate(samples[first : first + size])._replace(step_targets=count)

    def validation(self) -> Iterator[Batch]:
        """Yield equally many batches on every rank, padding with batches that have no targets."""
        total, size = self.source.validation_samples, self.micro_batch_size
        ours = range(total)[self.rank :: self.world_size]
        for first in range(0, math.ceil(total / self.world_size), size):
            indices = ours[first : first + size]
            batch = _collate([self.source.validation_sample(i) for i in indices or [0]])
            yield batch if indices else batch._replace(targets=batch.targets.fill_(IGNORED))


def _collate(samples: list[Sample]) -> Batch:
    def padded(rows: Sequence[NDArray[np.int64]], padding: int) -> Tensor:
        tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=padding)

    input_ids, targets, contexts = zip(*samples, strict=True)
    context = None if contexts[0] is None else padded(contexts, NO_TOKEN)
    inputs = padded(input_ids, 0)
    padding = inputs.numel() - sum(map(len, input_ids))
    return Batch(inputs, padded(targets, IGNORED), context, padding=padding)
