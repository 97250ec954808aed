"""The rules for reading questions and prose, by the data version of a run."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from common.tasks import answers, overlap, scripts, sentences, version2
from common.tasks.sentences import Span


class Rules(NamedTuple):
    answers_in: Callable[[Any, str, str], Iterator[str]] = answers.answers_in
    occurrences: Callable[[str, str], list[Span]] = answers.occurrences
    sentence_spans: Callable[[str], list[Span]] = sentences.sentence_spans
    spaced_words: Callable[[str], list[str]] = scripts.spaced_words
    plain_words: Callable[[str], list[str]] = overlap.words_of


def rules_of(version: int) -> Rules:
    if version > 2:
        return Rules()
    return Rules(
        version2.answers_in,
        version2.occurrences,
        version2.sentence_spans,
        version2.spaced_words,
        overlap.squads_words,
    )
