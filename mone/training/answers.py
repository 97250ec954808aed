"""Locating an answer in its context, from the tokens alone.

targets   _ 4 1 7 <end>          words: `417`. Blanks and unmatched words have no place.
context   for pear is : _ 4 1 7 .
"""

from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from common.base.loss import IGNORED
from common.data.batches import NO_TOKEN
from common.data.tokenizer import Tokenizer


class Places(NamedTuple):
    """The positions of the A target tokens that occur in their contexts."""

    rows: Tensor  # [A]
    columns: Tensor  # [A]: the input that predicts the target
    found: Tensor  # bool [A, N]: where the context has the target, inside the same word

    def in_context(self, batch: int) -> Tensor:
        """Return bool [B, N]: the tokens that any target of their row is found at."""
        counts = self.found.new_zeros(batch, self.found.shape[1], dtype=torch.long)
        return counts.index_add(0, self.rows, self.found.long()) > 0

    def middle(self) -> Tensor:
        """Return [A]: of a target that its context repeats, the middle place stands for all."""
        occurrence = self.found.cumsum(1)
        return (2 * occurrence >= occurrence[:, -1:]).byte().argmax(1)


class AnswerFinder:
    """Matches word by word, since an answer may list words that stand apart in the context.

    Args:
        spans: match a whole answer where that is possible. Its end token then has the place after
            it, whose token tells whether the answer goes on.
    """

    def __init__(self, tokenizer: Tokenizer, spans: bool = False) -> None:
        self.spans = spans
        # Twice, since SentencePiece and word-level decoders drop the space of a first token.
        self._twice = cache(lambda token: tokenizer.decode([token, token]))

    def __call__(self, context: Tensor, targets: Tensor) -> Places:
        """context [B, N], targets [B, T]."""
        rows, columns, found = [], [], []
        for row, (text, wanted) in enumerate(zip(context.cpu(), targets.tolist(), strict=True)):
            length = int((text != NO_TOKEN).sum())
            for column, places in self._places(text[:length], wanted):
                if len(places := places[places < length]):
                    rows.append(row)
                    columns.append(column)
                    found.append(torch.zeros(len(text)).bool().index_fill(0, places, 1))
        masks = torch.stack(found) if found else torch.zeros(0, context.shape[1]).bool()
        indices = (torch.tensor(each, dtype=torch.long) for each in (rows, columns))
        return Places(*(tensor.to(context.device) for tensor in (*indices, masks)))

    def _places(self, text: Tensor, targets: list[int]) -> Iterator[tuple[int, Tensor]]:
        words = self._words(targets)
        for is_answer, run in groupby(range(len(targets)), lambda i: targets[i] != IGNORED):
            columns = list(run)
            if not is_answer:
                continue
            if self.spans and len(starts := _starts(text, targets[columns[0] : columns[-1]])):
                yield from ((column, starts + offset) for offset, column in enumerate(columns))
                continue
            for word in (word for word in words if columns[0] <= word.start <= columns[-1]):
                starts = _starts(text, targets[word.start : word.stop])
                yield from ((column, starts + offset) for offset, column in enumerate(word))

    def _words(self, targets: list[int]) -> list[range]:
        blank = [token == IGNORED or not self._twice(token).strip() for token in targets]
        begins = [
            index
            for index, token in enumerate(targets)
            if not index or blank[index] or blank[index - 1] or " " in self._twice(token).strip()
        ]
        return [range(a, b) for a, b in pairwise([*begins, len(targets)]) if not blank[a]]


def _starts(text: Tensor, tokens: list[int]) -> Tensor:
    if not 0 < len(tokens) <= len(text):
        return text.new_zeros(0)
    return (text.unfold(0, len(tokens), 1) == torch.tensor(tokens)).all(1).nonzero()[:, 0]
