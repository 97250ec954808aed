"""How sentences, words and answers are found in a text."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from common.data.rules import DataRules
from common.tasks import answers, english, overlap, scripts, sentences
from common.tasks.sentences import Span


class Language(NamedTuple):
    """The defaults suit any script."""

    answers_in: Callable[[object, str, str], Iterator[str]] = answers.answers_in
    occurrences: Callable[[str, str], list[Span]] = answers.occurrences
    sentence_spans: Callable[[str], list[Span]] = sentences.sentence_spans
    spaced_words: Callable[[str], list[str]] = scripts.spaced_words
    plain_words: Callable[[str], list[str]] = overlap.words_of


ENGLISH = Language(
    answers_in=english.answers_in,
    occurrences=english.occurrences,
    sentence_spans=english.sentence_spans,
    spaced_words=english.spaced_words,
    plain_words=overlap.squads_words,
)


def language_of(rules: DataRules) -> Language:
    return Language() if rules.any_script else ENGLISH
