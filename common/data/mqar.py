"""Multi-query associative recall under a varying load, with its facts anywhere in the context.

`recall` writes a fixed number of pairs at the very start. Here a sequence has one of several
numbers of pairs, and each quarter of what precedes the questions holds a quarter of them, at random
places. With four pairs, where `.` is filler and `-` has no target:

    input_ids   A 7 . . | . . B 3 | C 5 . . | D 7 . . | C 5 A 7 D 7 B 3
    targets     - - - - | - - - - | - - - - | - - - - | 5 - 7 - 7 - 3 -

Each quarter is asked about equally often, and no pair twice, since a question shows its answer.
"""

import numpy as np
from numpy.typing import NDArray

from common.base.loss import IGNORED
from common.data.recall import FILLER, Pairs
from common.data.source import Sample
from common.errors import UserError, require_number

PARTS = 4


class Mqar(Pairs):
    """The `data=mqar` task.

    Args:
        loads: the numbers of pairs, of which a sequence has one at random.
        questions: the maximum number of pairs that a sequence asks about.
    """

    def __init__(
        self,
        context: int,
        validation_samples: int,
        keys: int,
        values: int,
        loads: list[int],
        questions: int,
    ) -> None:
        super().__init__(context, validation_samples, keys, values)
        self.loads, self.questions = loads, questions
        if any(count % PARTS for count in (*self.loads, questions)):
            raise UserError(
                f"data.loads={loads} and data.questions={questions} do not split into quarters.",
                f"Give multiples of {PARTS}.",
            )
        most = max(self.loads)
        require_number("data.keys", keys, whole=True, at_least=most)
        if context % (2 * PARTS) or context < 2 * (most + questions):
            raise UserError(
                f"{context} tokens are not valid for {most} pairs and {questions} questions.",
                f"Give a multiple of {2 * PARTS} that is at least {2 * (most + questions)}.",
            )

    def fingerprint(self) -> str:
        sizes = self.context, self.questions, self.keys, self.values, *self.loads
        return "-".join(["mqar", *map(str, sizes)])

    def draw(self, random: np.random.Generator) -> Sample:
        return self.draw_with_origins(random)[0]

    def draw_with_origins(self, random: np.random.Generator) -> tuple[Sample, NDArray[np.int64]]:
        """Also return, at each question, the quarter that wrote its answer; elsewhere -1."""
        pairs = self.draw_pairs(random, random.choice(self.loads))
        origins = np.arange(len(pairs)) % PARTS
        slots, size = np.full((self.context // 2, 2), FILLER), self.context // 2 - self.questions
        for part, free in enumerate(np.split(np.arange(size), PARTS)):
            slots[random.choice(free, len(pairs) // PARTS, replace=False)] = pairs[origins == part]
        asked = random.permutation(min(len(pairs), self.questions))
        slots[size : size + len(asked)] = pairs[asked]
        input_ids, at_keys = slots.ravel(), np.full(self.context, -1)
        at_keys[2 * size :: 2][: len(asked)] = origins[asked]
        return Sample(input_ids, np.where(at_keys < 0, IGNORED, np.roll(input_ids, -1))), at_keys
