"""Long documents, made of the contexts of a pool."""

import random
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import cycle

from common.data.rules import DataRules
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.sampling import random_order

MOST_MISSES = 8  # a document is full after this many contexts did not fit
BETWEEN = "\n\n"

Admits = Callable[[str], bool]


class Filler:
    """Draws the contexts that fill a document up to its length."""

    def __init__(self, tokenizer: Tokenizer, rules: DataRules) -> None:
        self.tokenizer, self.rules = tokenizer, rules
        self.tokens = lru_cache(2**16)(self._count)

    def fill(
        self, contexts: list[str], admits: Admits, budget: int, generator: random.Random
    ) -> list[str]:
        """Return contexts that fit into `budget` tokens. They repeat if there are too few."""
        if len(contexts) < 2:
            raise UserError("A document needs rows about more than one context.", "Add some.")
        drawn = (contexts[index] for index in random_order(len(contexts), generator))
        others: Iterable[str] = filter(admits, drawn)
        if not self.rules.lazy_draws:
            generator.shuffle(others := list(filter(admits, contexts)))
        chosen, misses = [], 0
        for text in cycle(others):
            if (tokens := self.tokens(text)) <= budget:
                chosen.append(text)
                budget -= tokens
            elif (misses := misses + 1) == MOST_MISSES:
                break
        return chosen

    def whole(
        self, contexts: list[str], admits: Admits, budget: int, generator: random.Random
    ) -> str | None:
        """Return a document of such contexts alone: one at least, or None if none is admitted."""
        parts = self.fill(contexts, admits, budget, generator)
        return BETWEEN.join(parts) or min(filter(admits, contexts), key=len, default=None)

    def _count(self, context: str) -> int:
        return max(1, len(self.tokenizer.encode(f"{context}{BETWEEN}A")) - 1)
