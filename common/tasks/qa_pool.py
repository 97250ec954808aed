"""The rows of one split, and which of their contexts cannot answer which of their questions."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import groupby

from common.tasks.overlap import split_words, words_of
from common.tasks.qa_rows import QaRow
from common.tasks.sampling import random_order


class Pool:
    """What the examples of a split are drawn from. No example has text from outside its pool.

    Args:
        questions: the most rows in an example.
        titles: the contexts' articles. A context without one is an article of its own.

    Attributes:
        groups: the rows of each example, which share their context.
        contexts: each once.
    """

    def __init__(self, rows: list[QaRow], questions: int, titles: Mapping[str, str]) -> None:
        runs = [list(run) for _, run in groupby(rows, lambda row: row.context)]
        self.rows, self.titles = rows, titles
        self.groups = [
            run[i : i + questions] for run in runs for i in range(0, len(run), questions)
        ]
        self.contexts = list(dict.fromkeys(run[0].context for run in runs))

    def article(self, context: str) -> str:
        return self.titles.get(context, context)

    @cached_property
    def articles(self) -> int:
        return len(set(map(self.article, self.contexts)))

    def may_answer(self, context: str, row: QaRow) -> bool:
        """Whether `context` has the words of one of the row's answers, or is asked its question."""
        text = _spellings(context)
        if any(spelling in text for answer in row.answers for spelling in _lines(answer)):
            return True
        return _spellings(row.question) in map(_spellings, self._questions[context])

    def is_unrelated(self, context: str, row: QaRow) -> bool:
        """Another paragraph of the row's article could well answer it in other words."""
        is_elsewhere = self.article(context) != self.article(row.context)
        return is_elsewhere and not self.may_answer(context, row)

    def absent_from(self, context: str, generator: random.Random) -> Iterator[QaRow]:
        """Yield in a random order the rows that `context` is unrelated to, each once."""
        drawn = (self.rows[index] for index in random_order(len(self.rows), generator))
        return (row for row in drawn if self.is_unrelated(context, row))

    @cached_property
    def _questions(self) -> dict[str, list[str]]:
        by_context = defaultdict(list)
        for row in self.rows:
            by_context[row.context].append(row.question)
        return by_context


@lru_cache(2**14)
def _spellings(text: str) -> str:
    """Return a line of words as they are scored (US), and one split at punctuation (U S)."""
    return "\n".join(f" {' '.join(words(text))} " for words in (words_of, split_words))


def _lines(text: str) -> list[str]:
    return _spellings(text).split("\n")
