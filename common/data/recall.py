"""Multi-query associative recall (Arora et al., arXiv 2312.04927): does a model use its memory?

With two pairs, where `.` is filler and `-` has no target:

    input_ids   A 7 B 3 . . . . B 3 A 7
    targets     - - - - - - - - 3 - 7 -

Values are drawn with replacement, so earlier answers say nothing about later ones.
"""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from common.base.loss import IGNORED
from common.data.source import Sample, Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError, require_number

FILLER = 0


class Pairs(Source):
    """Sequences of random key-value pairs, each key and each value a token.

    Args:
        keys, values: how many different ones there are. Chance is 1 / values.
    """

    def __init__(self, context: int, validation_samples: int, keys: int, values: int) -> None:
        super().__init__(context, validation_samples)
        self.keys, self.values = keys, values

    @abstractmethod
    def draw(self, random: np.random.Generator) -> Sample:
        """Return one sequence."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return all that the sequences depend on."""

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        if 1 + self.keys + self.values > tokenizer.vocab_size:
            raise UserError(
                f"{self.keys} keys and {self.values} values do not fit a vocabulary of "
                f"{tokenizer.vocab_size}.",
                "Use fewer, or a larger tokenizer.",
            )
        return self.fingerprint()

    def train_sample(self, seed: int, index: int) -> Sample:
        return self.draw(np.random.default_rng([1, seed, index]))

    def validation_sample(self, index: int) -> Sample:
        return self.draw(np.random.default_rng([2, index]))

    def draw_pairs(self, random: np.random.Generator, count: int) -> NDArray[np.int64]:
        """Return [count, 2], with distinct keys."""
        keys = 1 + random.choice(self.keys, count, replace=False)
        return np.stack([keys, 1 + self.keys + random.integers(self.values, size=count)], 1)


class Recall(Pairs):
    """The `data=recall` task.

    Args:
        pairs: key-value pairs per sequence; each is asked once.
        gap: the minimum number of filler tokens between the last pair and the first question.
    """

    def __init__(
        self, context: int, validation_samples: int, pairs: int, keys: int, values: int, gap: int
    ) -> None:
        super().__init__(context, validation_samples, keys, values)
        require_number("data.keys", keys, whole=True, at_least=pairs)
        if context < 4 * pairs + gap:
            raise UserError(
                f"data.context={context} is too short for {pairs} pairs and a gap of {gap}.",
                f"The shortest that fits is {4 * pairs + gap}.",
            )
        self.pairs = pairs

    def fingerprint(self) -> str:
        return f"recall-{self.context}-{self.pairs}-{self.keys}-{self.values}"

    def target_count(self, seed: int, index: int) -> int:
        return self.pairs

    def draw(self, random: np.random.Generator) -> Sample:
        written = self.draw_pairs(random, self.pairs)
        asked = random.permutation(written)
        input_ids, targets = np.full(self.context, FILLER), np.full(self.context, IGNORED)
        input_ids[: written.size], input_ids[-asked.size :] = written.ravel(), asked.ravel()
        targets[-asked.size :: 2] = asked[:, 1]
        return Sample(input_ids, targets)
