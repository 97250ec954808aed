"""Recall of a fact, by where it was written and by how much was written after it.

The context has four equal parts. Each is new key-value pairs, and then questions about the pairs of
every part so far. With two parts and one question per part, where `-` has no target:

    input_ids   A 7 B 3 C 5 B 3 | D 1 E 7 D 1 A 7
    targets     - - - - - - 3 - | - - - - 1 - 7 -

No pair is asked twice, since a question shows its answer. Values are drawn with replacement.
"""

import numpy as np
from numpy.typing import NDArray

from common.base.loss import IGNORED
from common.data.recall import Pairs
from common.data.source import Sample
from common.errors import UserError, require_number

PARTS = 4


class Interference(Pairs):
    """The `data=interference` task.

    Args:
        questions: how many questions a part asks about itself, and about each earlier part.
    """

    def __init__(
        self, context: int, validation_samples: int, keys: int, values: int, questions: int
    ) -> None:
        super().__init__(context, validation_samples, keys, values)
        least = 2 * PARTS * (PARTS + 1) * questions
        if context % (2 * PARTS) or context < least:
            raise UserError(
                f"data.context={context} is not compatible with data.questions={questions}.",
                f"Give a multiple of {2 * PARTS} that is at least {least}.",
            )
        self.questions = questions
        self.new_pairs = [context // PARTS // 2 - (part + 1) * questions for part in range(PARTS)]
        require_number("data.keys", keys, whole=True, at_least=sum(self.new_pairs))

    def fingerprint(self) -> str:
        return f"interference-{self.context}-{self.questions}-{self.keys}-{self.values}"

    def target_count(self, seed: int, index: int) -> int:
        return self.questions * PARTS * (PARTS + 1) // 2

    def draw(self, random: np.random.Generator) -> Sample:
        return self.draw_with_origins(random)[0]

    def draw_with_origins(self, random: np.random.Generator) -> tuple[Sample, NDArray[np.int64]]:
        """Also return, at each question, the part that wrote its answer; elsewhere -1."""
        pairs = np.split(self.draw_pairs(random, sum(self.new_pairs)), np.cumsum(self.new_pairs))
        unasked = [iter(random.permutation(written)) for written in pairs]
        slots, origins = [], []
        for part in range(PARTS):
            asked = random.permutation(np.arange(part + 1).repeat(self.questions))
            slots += [*pairs[part], *(next(unasked[origin]) for origin in asked)]
            origins += [-1] * len(pairs[part]) + asked.tolist()
        input_ids, at_keys = np.concatenate(slots), np.full(self.context, -1)
        at_keys[::2] = origins
        return Sample(input_ids, np.where(at_keys < 0, IGNORED, np.roll(input_ids, -1))), at_keys
