"""Where samples come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.base.loss import IGNORED
from common.data.held_out import HeldOut
from common.data.tokenizer import Tokenizer


class Sample(NamedTuple):
    input_ids: NDArray[np.int64]  # [T]
    targets: NDArray[np.int64]  # [T]: what should follow each input, or IGNORED
    context: NDArray[np.int64] | None = None  # [N]: for a model that writes it to a memory first


class Source(ABC):
    """Samples as a pure function of (seed, index), so that any rank can resume at any step.

    Args:
        context: tokens per sequence.
        validation_samples: how many sequences to validate on, at most.
    """

    def __init__(self, context: int, validation_samples: int) -> None:
        self.context, self.validation_samples = context, validation_samples

    @abstractmethod
    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        """Do the long work for a run of `train_samples`, and return the data's fingerprint."""

    def prepare_ahead(self, tokenizer: Tokenizer, train_samples: int, workers: int) -> str:
        """Like `prepare`, but in up to `workers` processes and ahead of training."""
        return self.prepare(tokenizer, train_samples)

    def held_out(self) -> HeldOut:
        """After `prepare`: return the text that it validates on. Generated text needs no index."""
        return HeldOut()

    def keep_out(self, held: HeldOut) -> None:  # noqa: B027
        """After `prepare`: train on none of this text, which another source holds out."""

    def print_plan(self, train_samples: int) -> None:  # noqa: B027
        """After `prepare`: say on stderr what a run of `train_samples` will train on."""

    @abstractmethod
    def train_sample(self, seed: int, index: int) -> Sample:
        """Return sample `index` of the endless training order that `seed` picks."""

    @abstractmethod
    def validation_sample(self, index: int) -> Sample:
        """Return one of `validation_samples` samples, which are the same for every seed."""

    def target_count(self, seed: int, index: int) -> int:
        """Return a training sample's number of targets. Override it to avoid building one."""
        return int((self.train_sample(seed, index).targets != IGNORED).sum())

    def parts(self) -> Mapping[str, "Part"]:
        """Return by name the sources that this one mixes. Each is then validated by itself."""
        return {}


class Part(NamedTuple):
    source: Source
    share: float  # of the training samples
