"""SWDE, SQuAD and FDA as completions (Arora et al., arXiv 2402.18668).

A row's text is a document and then a cue, such as "director:", which its value should follow.
Without a length, the prompt is that text, as in lm_eval. At every length it follows the
benchmark's authors (HazyResearch/prefix-linear-attention), who end a page with its key alone.
"""

import re
from bisect import bisect_right
from dataclasses import replace

from common.config.values import Values
from common.errors import UserError
from common.tasks.benchmarks import RECALL_QA, load_rows
from common.tasks.example import Example, Question
from common.tasks.prompts import Prompts
from common.tasks.task import Request, Split, Task

BESIDE_THE_DOCUMENT = 50
LONGEST_CUE = 500  # characters
SUMMARY = "Summary of information above..."  # in SWDE, it opens a list of the page's other values


class RecallQa(Task):
    names = tuple(RECALL_QA)
    max_new_tokens = 48
    data_keys = ()

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.rows, self.settings = load_rows(name, request.data_dir, request.stand_ins)
        self.count = request.count(len(self.rows))

    def default_length(self, context: int) -> None:
        """Whole documents, as in lm_eval."""

    def example(self, split: Split, index: int, length: int | None) -> Example:
        text, value = (self.rows[index][column].strip() for column in ("text", "value"))
        document, cue = split_cue(text) if length is None else document_and_cue(self.rows[index])
        kept = document if length is None else self._shortened(document, value, length)
        questions, query = (Question(cue, "", (value,)),), cue.removeprefix(".").strip()
        example = Example(kept, questions, separator="", chat=False, query=query)
        return replace(example, cut=kept != document, echoed=kept + cue)

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        return contains(example.question.answers[0], prediction)

    def _shortened(self, document: str, value: str, length: int) -> str:
        """Keep a part of the document with the answer in its middle."""
        if (keep := length - BESIDE_THE_DOCUMENT) < 1:
            raise UserError(
                f"A length of {length} leaves {self.name} no document.",
                f"The shortest is {BESIDE_THE_DOCUMENT + 1}.",
            )
        starts = self.prompts.tokenizer.token_starts(document)
        if len(starts) <= keep:
            return document
        found = re.search(re.escape(value), document, re.IGNORECASE)
        first = max(0, bisect_right(starts, found.start() if found else 0) - 1 - keep // 2)
        end = starts[first + keep] if first + keep < len(starts) else len(document)
        return document[starts[first] : end]


def document_and_cue(row: Values) -> tuple[str, str]:
    """Return the part of a row that may be cut, and the cue that follows it at every length."""
    text, key = row["text"].strip(), row.get("key", "").strip()
    page, summary, values = text.partition(SUMMARY)
    if summary and not key:
        key = values.rpartition("\n")[2].strip().removesuffix(":")
    if key:
        page = page.strip()
        while page.lower().endswith(f"{key}:".lower()):
            page = page[: -len(key) - 1].rstrip()
        return page.rstrip("."), f". {key[0].upper()}{key[1:]}:"
    # SQuAD's cue is a statement, and may hold a full stop of its own, as in "Dr. Seuss wrote".
    paragraph = row.get("context", "").strip()
    if paragraph and text.startswith(paragraph) and text != paragraph:
        return paragraph, text.removeprefix(paragraph)
    return split_cue(text)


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
