"""Where an answer stands in its context, found from the tokens alone.

targets   _ 4 1 7 <end>          words: `417`. Blanks and unmatched words have no place.
context   for pear is : _ 4 1 7 .
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from common.data.tokenizer import Tokenizer
from common.loss import IGNORED


class Places(NamedTuple):
    """Of A targets that occur in their contexts."""

    rows: Tensor  # [A]
    columns: Tensor  # [A]: the input that predicts the target
    found: Tensor  # bool [A, N]: where the context has the target, inside the same word

    def in_context(self, batch: int) -> Tensor:
        """Return bool [B, N]: the tokens that any target of their row is found at."""
        counts = self.found.new_zeros(batch, self.found.shape[1], dtype=torch.long)
        return counts.index_add(0, self.rows, self.found.long()) > 0


class AnswerFinder:
    """Matches word by word, since an answer may list words that stand apart in the context."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Twice, since SentencePiece and word-level decoders drop the space of a first token.
        self._twice = cache(lambda token: tokenizer.decode([token, token]))

    def __call__(self, context: Tensor, targets: Tensor) -> Places:
        """context [B, N], targets [B, T]."""
        rows, columns, found = [], [], []
        for row, (text, wanted) in enumerate(zip(context.cpu(), targets.tolist(), strict=True)):
            for word in self._words(wanted):
                if len(word) > len(text):
                    continue
                tokens = torch.tensor(wanted[word.start : word.stop])
                starts = (text.unfold(0, len(word), 1) == tokens).all(1).nonzero()[:, 0]
                for offset, column in enumerate(word if len(starts) else ()):
                    rows.append(row)
                    columns.append(column)
                    found.append(torch.zeros(len(text)).bool().index_fill(0, starts + offset, 1))
        masks = torch.stack(found) if found else torch.zeros(0, context.shape[1]).bool()
        indices = (torch.tensor(each, dtype=torch.long) for each in (rows, columns))
        return Places(*(tensor.to(context.device) for tensor in (*indices, masks)))

    def _words(self, targets: list[int]) -> list[range]:
        blank = [token == IGNORED or not self._twice(token).strip() for token in targets]
        begins = [
            index
            for index, token in enumerate(targets)
            if not index or blank[index] or blank[index - 1] or " " in self._twice(token).strip()
        ]
        return [range(a, b) for a, b in pairwise([*begins, len(targets)]) if not blank[a]]
