"""Completing a quotation from plain text, given the first words of one of its sentences.

The later tokens of any extractive answer are copied in this way, and the task needs no labels.
"""

import random
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from common.base.hashing import digest
from common.config.data import QuoteSettings
from common.data.held_out import HeldOut
from common.data.rules import DataRules
from common.data.shards import documents_in, find_files
from common.errors import UserError
from common.tasks.example import Example, Question
from common.tasks.language import Language, language_of
from common.tasks.overlap import best_f1, exact_match
from common.tasks.prompts import Prompts
from common.tasks.sampling import first_documents, spread_sample
from common.tasks.scripts import spaced_words
from common.tasks.task import Request, Split, Task

QUESTION = "Complete the quotation from the text:"
GIVEN_WORDS, QUOTED_WORDS = 5, 10
LONGEST = 40  # words. A longer sentence counts as several.
MOST_SENTENCES = 2**20
FIRST_SENTENCES = 1_000_000  # without `DataRules.samples_whole_text`


class Sentences(NamedTuple):
    training: list[str]
    held_out: list[str]


class Quotes(Task):
    names = ("quotes",)
    trains = True
    max_new_tokens = 48
    answers_are_spans = True
    data_keys = tuple(QuoteSettings.model_fields)

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.training, self.held_out = self.read(request)
        self.language = language_of(request.rules)
        self.count, self._count = request.samples or 500, lru_cache(2**16)(self._tokens)
        self.settings = {"data": digest(self.held_out), "seed": request.seed}

    @classmethod
    def read(cls, request: Request) -> Sentences:
        """Read the text, once for all the tasks of a command. It needs no tokenizer."""
        keys = request.settings(QuoteSettings)
        training, held_out = request.read_once(_split, keys)
        is_split = keys.validation_path or keys.validation_share
        if is_split and not (request.rules.filters_held_out or request.for_training):
            # The run may have trained on copies of its held-out sentences.
            held_out = _require_some(_without_copies(held_out, training))
        return Sentences(training, held_out)

    def training_digest(self) -> str:
        return digest(self.training)

    def held_out_texts(self) -> Iterable[str]:
        """As one text too, since another source may cut it in the middle of a sentence."""
        return [*self.held_out, " ".join(self.held_out)]

    def keep_out(self, held: HeldOut) -> None:
        self.training = _require_some(held.without(self.training))

    def example(self, split: Split, index: int, length: int | None) -> Example:
        """A passage has at least one sentence, and none twice."""
        assert length is not None
        generator = random.Random(f"{split}/{index}")
        sentences = self.training if split.name == "train" else self.held_out
        first = last = asked = generator.randrange(len(sentences))
        words = self.language.spaced_words(sentences[asked])
        given = min(GIVEN_WORDS, len(words) - 1)
        start, rest = "".join(words[:given]), "".join(words[given : given + QUOTED_WORDS])
        question = Question(QUESTION, start := start.lstrip(), (rest.lstrip(),), rest)
        shortest = self.prompts.count(Example(sentences[asked], (question,)))
        budget = length - self.max_new_tokens - shortest
        depth = generator.random()
        while sides := [i for i in (last + 1, first - 1) if 0 <= i < len(sentences)]:
            added = sides[-(generator.random() < depth)]
            if (budget := budget - self._count(sentences[added])) < 0:
                break
            first, last = min(first, added), max(last, added)
        passage = " ".join(sentences[first : last + 1])
        depth = (asked - first) / (last + 1 - first)
        return Example(passage, (question,), depth=depth, shown=f"{QUESTION} {start}")

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        """Only as many words count as the answer has."""
        (answer,) = example.question.answers
        said = "".join(spaced_words(prediction)[: len(spaced_words(answer))])
        return exact_match([answer], said) | best_f1([answer], said)

    def _tokens(self, sentence: str) -> int:
        return len(self.prompts.tokenizer.encode(f" {sentence}"))


def _split(keys: QuoteSettings, rules: DataRules) -> Sentences:
    if keys.path is None:
        raise UserError("There is no text to quote.", "Give it as data.path=<file or folder>.")
    is_split = keys.validation_path or keys.validation_share
    training = _sentences("path", keys, rules, held_out=not is_split)
    if keys.validation_path:
        held_out = _sentences("validation_path", keys, rules, held_out=True)
    elif keys.validation_share:
        cut = len(training) - max(1, round(keys.validation_share * len(training)))
        training, held_out = training[:cut], training[cut:]
    else:
        return Sentences(training, training)
    if not rules.filters_held_out:
        return Sentences(training, held_out)
    # The same text may stand elsewhere, cut into other sentences.
    training = HeldOut.of([" ".join(held_out).encode()]).without(training)
    return Sentences(_require_some(_without_copies(training, held_out)), held_out)


def _without_copies(sentences: list[str], others: list[str]) -> list[str]:
    copies = set(others)
    return [sentence for sentence in sentences if sentence not in copies]


def _require_some(sentences: list[str]) -> list[str]:
    if not sentences:
        raise UserError(
            "The text to train on and the text to validate on have the same sentences.",
            "Give other prose as data.path=, or validate on other text.",
        )
    return sentences


def _sentences(key: str, keys: QuoteSettings, rules: DataRules, held_out: bool) -> list[str]:
    location, language = getattr(keys, key), language_of(rules)
    files = find_files(f"data.{key}", location, keys.column, rules, held_out)
    documents = (_sentences_in(text, language) for text in documents_in(files, keys.column))
    if rules.samples_whole_text:
        found = spread_sample(chain.from_iterable(documents), MOST_SENTENCES, "sentences")
    else:
        found = first_documents(documents, FIRST_SENTENCES)[:FIRST_SENTENCES]
    if len(found) < 2:
        raise UserError(f"data.{key}={location} has fewer than two sentences.", "Give more prose.")
    return found


def _sentences_in(text: str, language: Language) -> list[str]:
    spans = language.sentence_spans(text)
    sentences = (language.spaced_words(text[start:end]) for start, end in spans)
    pieces = (w[at : at + LONGEST] for w in sentences for at in range(0, len(w), LONGEST))
    return ["".join(piece).lstrip() for piece in pieces if len(piece) > 1]
