"""One global order of samples, sliced by step, rank and micro-batch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data.source import Sample, Source
from common.errors import UserError, require_number
from common.loss import IGNORED


class Batch(NamedTuple):
    input_ids: Tensor  # [B, T]
    targets: Tensor  # [B, T]
    step_targets: int = 0  # in training: the targets of the whole step, over all ranks


@dataclass(frozen=True)
class Batches:
    """Step `s` trains on samples `s * batch_size` onward, on any number of devices."""

    source: Source
    seed: int
    batch_size: int
    micro_batch_limit: int
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        require_number("data.batch_size", self.batch_size, whole=True, at_least=1)
        require_number("data.micro_batch_size", self.micro_batch_limit, whole=True, at_least=1)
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
            for first in range(0, len(ours), size):
                samples = [
                    self.source.train_sample(self.seed, i) for i in ours[first : first + size]
                ]
                yield Batch(*_stack(samples), count)

    def validation(self) -> Iterator[Batch]:
        """Every rank gets equally many batches: one that has run out gets no targets."""
        total, size = self.source.validation_samples, self.micro_batch_size
        ours = range(total)[self.rank :: self.world_size]
        for first in range(0, math.ceil(total / self.world_size), size):
            indices = ours[first : first + size]
            input_ids, targets = _stack([self.source.validation_sample(i) for i in indices or [0]])
            yield Batch(input_ids, targets if indices else torch.full_like(targets, IGNORED))


def _stack(samples: list[Sample]) -> tuple[Tensor, Tensor]:
    input_ids, targets = (torch.from_numpy(np.stack(part)) for part in zip(*samples, strict=True))
    return input_ids, targets
