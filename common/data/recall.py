"""Multi-query associative recall (Arora et al., arXiv 2312.04927): does a model use its memory?

With two pairs, where `.` is filler and `-` has no target:

    input_ids   A 7 B 3 . . . . B 3 A 7
    targets     - - - - - - - - 3 - 7 -

Values are drawn with replacement, so earlier answers say nothing about later ones.
"""

import numpy as np

from common.data.source import Sample, Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError, require_number
from common.loss import IGNORED

FILLER = 0


class Recall(Source):
    """Args:
    pairs: key-value pairs per sequence; each is asked once.
    keys, values: how many different ones there are. Chance is 1 / values.
    gap: the least filler between the last pair and the first question.
    """

    def __init__(
        self, context: int, validation_samples: int, pairs: int, keys: int, values: int, gap: int
    ) -> None:
        super().__init__(context, validation_samples)
        require_number("data.pairs", pairs, whole=True, at_least=1)
        require_number("data.keys", keys, whole=True, at_least=pairs)
        require_number("data.values", values, whole=True, at_least=2)
        require_number("data.gap", gap, whole=True, at_least=0)
        if context < 4 * pairs + gap:
            raise UserError(
                f"data.context={context} is too short for {pairs} pairs and a gap of {gap}.",
                f"The shortest that fits is {4 * pairs + gap}.",
            )
        self.pairs, self.keys, self.values = pairs, keys, values

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        if 1 + self.keys + self.values > tokenizer.vocab_size:
            raise UserError(
                f"{self.keys} keys and {self.values} values do not fit a vocabulary of "
                f"{tokenizer.vocab_size}.",
                "Use fewer, or a larger tokenizer.",
            )
        return f"recall-{self.context}-{self.pairs}-{self.keys}-{self.values}"

    def train_sample(self, seed: int, index: int) -> Sample:
        return self._draw(np.random.default_rng([1, seed, index]))

    def validation_sample(self, index: int) -> Sample:
        return self._draw(np.random.default_rng([2, index]))

    def target_count(self, seed: int, index: int) -> int:
        return self.pairs

    def _draw(self, random: np.random.Generator) -> Sample:
        keys = 1 + random.choice(self.keys, self.pairs, replace=False)
        values = 1 + self.keys + random.integers(self.values, size=self.pairs)
        written = np.stack([keys, values], 1)
        asked = random.permutation(written)
        input_ids, targets = np.full(self.context, FILLER), np.full(self.context, IGNORED)
        input_ids[: written.size], input_ids[-asked.size :] = written.ravel(), asked.ravel()
        targets[-asked.size :: 2] = asked[:, 1]
        return Sample(input_ids, targets)
