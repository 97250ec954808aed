"""Sentences, words and answers by the rules of English, where `DataRules.any_script` is off."""

import re
from collections.abc import Iterator

from common.tasks.answers import exact_spans, loose_spans, spelled_out
from common.tasks.sentences import Span, spans_between

GAP = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|Jr|No|vs))(?<!\bMrs)[.!?][\"'”’)\]]*(\s+)(?=[^\sa-z])"
    r"|(\n\s*\n\s*)"
)


def sentence_spans(text: str) -> list[Span]:
    return spans_between([gap.span(1 if gap[1] else 2) for gap in GAP.finditer(text)], len(text))


def spaced_words(text: str) -> list[str]:
    return [f" {word}" for word in text.split()]


def occurrences(answer: str, context: str) -> list[Span]:
    """An answer that stands nowhere as a whole word is also found inside one."""
    spans = exact_spans(answer, context) or loose_spans(answer, context)
    around = (((a, b), context[a - 1 : a] + context[b : b + 1]) for a, b in spans)
    return [span for span, outside in around if not any(map(str.isalnum, outside))] or spans


def answers_in(value: object, context: str, what: str) -> Iterator[str]:
    return _texts_in(spelled_out(value, what) if isinstance(value, str) else value)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        yield from _texts_in(value.get("text"))
    elif value is not None:
        yield value if isinstance(value, str) else str(value).removesuffix(".0")
