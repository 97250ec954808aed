"""SWDE, SQuAD and FDA as completions (Arora et al., arXiv 2402.18668).

A row's text is a document and then a cue, such as "director:", which its value should follow.
"""

import re
from bisect import bisect_right
from functools import partial

from common.errors import UserError
from common.tasks.benchmarks import RECALL_QA, load_rows
from common.tasks.prompts import Prompts
from common.tasks.task import Item, Request, Task

BESIDE_THE_DOCUMENT = 50
LONGEST_CUE = 500  # characters


class RecallQa(Task):
    names = tuple(RECALL_QA)
    room = 48

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.rows, self.settings = load_rows(name, request.data_dir, request.stand_ins)
        self.count = request.count(len(self.rows))

    def default_length(self, context: int) -> None:
        """Whole documents, as in lm_eval."""

    def item(self, index: int, length: int | None) -> Item:
        text, value = (self.rows[index][column].strip() for column in ("text", "value"))
        kept = text if length is None else self._shortened(text, value, length)
        facts = {"question": split_cue(text)[1].strip(), "answers": [value], "cut": kept != text}
        return Item(self.prompts.plain(kept), partial(contains, value), facts, kept)

    def _shortened(self, text: str, value: str, length: int) -> str:
        """Keep the cue, and a part of the document with the answer in its middle."""
        if (keep := length - BESIDE_THE_DOCUMENT) < 1:
            raise UserError(
                f"A length of {length} leaves {self.name} no document.",
                f"The shortest is {BESIDE_THE_DOCUMENT + 1}.",
            )
        document, cue = split_cue(text)
        encoded = self.prompts.tokenizer.backend.encode(document, add_special_tokens=False)
        starts = [start for start, _ in encoded.offsets]
        if len(starts) <= keep:
            return text
        found = re.search(re.escape(value), document, re.IGNORECASE)
        first = max(0, bisect_right(starts, found.start() if found else 0) - 1 - keep // 2)
        end = starts[first + keep] if first + keep < len(starts) else len(document)
        return document[starts[first] : end] + cue


def split_cue(text: str) -> tuple[str, str]:
    """Return the document and the cue: the last line or sentence, with the space before it."""
    start = max(0, len(text) - LONGEST_CUE)
    for gap in re.compile(r"\n+|(?<=[.!?]) ").finditer(text, start):
        start = gap.start()
    return text[:start], text[start:]


def contains(value: str, prediction: str) -> dict[str, float]:
    """An empty value, which any output contains, scores nothing."""
    line = prediction.partition("\n")[0]
    return {"contains": float(bool(value) and value.lower() in line.lower())}
