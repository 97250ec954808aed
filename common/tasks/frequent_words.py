"""RULER's frequent-word extraction: words in Zipf's proportions, of which three are asked for."""

import math
import random
import string
from collections.abc import Callable

from common.config.data import RulerSettings
from common.errors import UserError
from common.tasks.example import Example, Question, distinct_draws
from common.tasks.wording import WORDINGS
from common.tasks.words import coded_words

NOISE_WORD = "..."
ZETA_OF_2 = math.pi**2 / 6
LEAST_UNTIED = math.ceil(4**2 * ZETA_OF_2)
SHORTEST_FOR_VOCABULARY = 300  # RULER's has a word per 50 tokens, and needs five


def frequent_words(
    generator: random.Random, settings: RulerSettings, length: int
) -> Callable[[int], Example]:
    """Return a function that builds the example at any size."""
    wording = WORDINGS[settings.wording]
    count = settings.fwe_vocabulary or (length - 50) // 50
    if count < 5:
        raise UserError(
            f"A length of {length} gives FWE a vocabulary of under five words.",
            f"Give at least {SHORTEST_FOR_VOCABULARY}, or set data.fwe_vocabulary.",
        )
    if settings.fwe_pool:
        pool = coded_words(settings.fwe_pool)
        words, candidate = generator.sample(pool, min(count - 1, len(pool))), "|".join(pool)
    else:
        letters, candidate = string.ascii_lowercase, r"\b[a-z]{6}\b"
        words = distinct_draws(count - 1, lambda: "".join(generator.choices(letters, k=6)), "words")
    questions = (Question(wording.words_question, wording.words_prefix, tuple(words[:3])),)
    order = generator.random()

    def build(size: int) -> Example:
        ranked = enumerate([NOISE_WORD, *words], 1)
        stream = [word for rank, word in ranked for _ in range(_occurrences(size, rank))]
        random.Random(order).shuffle(stream)
        lead = wording.words_instruction
        return Example(lead + " ".join(stream), questions, candidate, instruction=lead)

    return build


def _occurrences(size: int, rank: int) -> int:
    return int(size / rank**2 / ZETA_OF_2)


def is_tied(size: int) -> bool:
    """Whether the third answer would be no more frequent than the next word."""
    return _occurrences(size, 4) == _occurrences(size, 5)
