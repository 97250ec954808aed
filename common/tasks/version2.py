"""How data version 2 reads questions and prose, so that its runs resume on the same samples.

It finds an answer inside a word if it stands nowhere else, and knows only English sentences.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from common.tasks.answers import exact_spans, loose_spans, spelled_out
from common.tasks.sentences import Span, spans_between

HAYSTACK_WORDS, QUOTED_SENTENCES = 2_000_000, 1_000_000
GAP = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Jr|No|vs))(?<!\bMrs)[.!?][\"'”’)\]]*(\s+)(?=[^\sa-z])"
    r"|(\n\s*\n\s*)"
)


def sentence_spans(text: str) -> list[Span]:
    return spans_between([gap.span(1 if gap[1] else 2) for gap in GAP.finditer(text)], len(text))


def spaced_words(text: str) -> list[str]:
    return [f" {word}" for word in text.split()]


def occurrences(answer: str, context: str) -> list[Span]:
    spans = exact_spans(answer, context) or loose_spans(answer, context)
    around = (((a, b), context[a - 1 : a] + context[b : b + 1]) for a, b in spans)
    return [span for span, outside in around if not any(map(str.isalnum, outside))] or spans


def answers_in(value: Any, context: str, what: str) -> Iterator[str]:
    return _texts_in(spelled_out(value, what) if isinstance(value, str) else value)


def first_documents(documents: Iterable[list[str]], enough: int) -> list[str]:
    """Join the documents' items, up to the document that brings them to `enough`."""
    items: list[str] = []
    for document in documents:
        items += document
        if len(items) >= enough:
            break
    return items


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        yield from _texts_in(value.get("text"))
    elif value is not None:
        yield value if isinstance(value, str) else str(value).removesuffix(".0")
