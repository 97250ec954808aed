"""Questions about a text, as in SQuAD. Training needs answers that are spans of it.

    qa_sentence    the sentence that holds the answer
    qa_paragraph   the row's whole context
    qa_document    that context among those of other rows, up to the length

Test rows come in an order that the seed shuffles, since neighbours in a file share their context.
"""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import cycle, groupby
from typing import NamedTuple

from common.base.hashing import digest
from common.config.data import QaSettings
from common.data.held_out import HeldOut
from common.errors import UserError
from common.tasks.example import Example, Question
from common.tasks.language import Language, language_of
from common.tasks.overlap import best_f1, exact_match
from common.tasks.prompts import Prompts
from common.tasks.qa_data import QaData
from common.tasks.qa_rows import QaRow
from common.tasks.sampling import random_order
from common.tasks.sentences import Span
from common.tasks.task import Request, Split, Task, shuffled

MOST_MISSES = 8  # a document is full after this many contexts did not fit


class Pool(NamedTuple):
    """What the examples of a split are drawn from."""

    groups: list[list[QaRow]]  # the rows of each example, which share their context
    contexts: list[str]  # each once


class Qa(Task):
    names = ("qa_sentence", "qa_paragraph", "qa_document")
    default_names = ("qa_paragraph",)
    trains = True
    max_new_tokens = 32
    typical_length = 512
    answers_are_spans = True
    data_keys = tuple(QaSettings.model_fields)

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.data, self.language = self.read(request), language_of(request.rules)
        self.held_out = self.data.held_out if request.for_training else self.data.tests
        self.count, self.skipped = request.count(len(self.held_out)), self.data.skipped
        self.questions = 1 if name == "qa_sentence" else request.questions_per_example
        self._tokens, self._pool = lru_cache(2**16)(self._count), cache(self._pool_of)
        self.settings = {"data": digest(self.held_out), "seed": request.seed}
        self.settings["prefixes"] = [self.data.keys.question_prefix, self.data.keys.answer_prefix]
        if request.lengths and name != "qa_document":
            raise UserError(
                f"{name} has no length to set.",
                "Leave out eval.lengths, or use it with eval.tasks=qa_document.",
            )

    @classmethod
    def read(cls, request: Request) -> QaData:
        """Read the held-out rows, once for all the tasks of a command. It needs no tokenizer."""
        data = request.read_once(QaData, request.settings(QaSettings))
        _ = data.held_out if request.for_training else data.tests
        return data

    def default_length(self, context: int) -> int | None:
        return context if self.name == "qa_document" else None

    def training_digest(self) -> str:
        return digest(self.data.training)

    def held_out_texts(self) -> Iterable[str]:
        return self.data.held_contexts()

    def keep_out(self, held: HeldOut) -> None:
        self.data.keep_out(held)
        self._pool.cache_clear()

    def example(self, split: Split, index: int, length: int | None) -> Example:
        groups, others = self._pool(split.name == "train")
        epoch, place = divmod(index, len(groups))
        group = groups[shuffled(len(groups), f"{split}/{epoch}")[place]]
        contexts, questions = zip(*map(self._asked, group), strict=True)
        if self.name != "qa_document":
            return Example(contexts[0], questions)
        assert length is not None
        generator = random.Random(f"{split}/{index}")
        budget = length - self.max_new_tokens - self.prompts.count(Example(contexts[0], questions))
        parts, depth = self._others(others, contexts[0], budget, generator), generator.random()
        parts.insert(int(depth * (len(parts) + 1)), contexts[0])
        return Example("\n\n".join(parts), questions, depth=depth)

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        """A model that was not trained to stop continues on a new line after its answer."""
        answers, line = example.question.answers, prediction.strip().partition("\n")[0]
        return exact_match(answers, line) | best_f1(answers, line)

    def _pool_of(self, training: bool) -> Pool:
        rows, size = self.data.training if training else self.held_out, self.questions
        runs = [list(run) for _, run in groupby(rows, lambda row: row.context)]
        groups = [run[first : first + size] for run in runs for first in range(0, len(run), size)]
        return Pool(groups, list(dict.fromkeys(run[0].context for run in runs)))

    def _asked(self, row: QaRow) -> tuple[str, Question]:
        answer, sentence = _answer_and_sentence(row, self.language)
        first, last = sentence if self.name == "qa_sentence" else (0, len(row.context))
        target = f" {row.answers[0]}"
        if answer:  # with the context's own spacing, it has the context's own tokens
            start, end = answer
            is_spaced = start > first and row.context[start - 1] == " "
            target = " " * is_spaced + row.context[start:end]
        keys = self.data.keys
        text = f"{keys.question_prefix} {row.question}".lstrip()
        return row.context[first:last], Question(text, keys.answer_prefix, row.answers, target)

    def _others(
        self, contexts: list[str], own: str, budget: int, generator: random.Random
    ) -> list[str]:
        """Return other contexts that fit into `budget` tokens. They repeat if there are too few."""
        if len(contexts) < 2:
            raise UserError("qa_document needs rows about more than one context.", "Add some.")
        drawn = (contexts[index] for index in random_order(len(contexts), generator))
        others: Iterable[str] = (text for text in drawn if text != own)
        if not self.data.rules.lazy_draws:
            generator.shuffle(others := [text for text in contexts if text != own])
        chosen, misses = [], 0
        for text in cycle(others):
            if (tokens := self._tokens(text)) <= budget:
                chosen.append(text)
                budget -= tokens
            elif (misses := misses + 1) == MOST_MISSES:
                break
        return chosen

    def _count(self, context: str) -> int:
        return max(1, len(self.prompts.tokenizer.encode(f"{context}\n\nA")) - 1)


def _answer_and_sentence(row: QaRow, language: Language) -> tuple[Span | None, Span]:
    """Of the answer's occurrences, take the one whose sentence shares most with the question.

    An answer that is no span, such as "yes", gets the best of all the sentences.
    """
    sentences = language.sentence_spans(row.context)
    asked = set(language.plain_words(row.question))
    starts, ends = [start for start, _ in sentences], [end for _, end in sentences]

    @cache
    def shared(sentence: Span) -> int:
        return len(asked.intersection(language.plain_words(row.context[slice(*sentence)])))

    def around(span: Span) -> Span:
        return starts[bisect_right(ends, span[0])], ends[bisect_left(starts, span[1]) - 1]

    if not (spans := language.occurrences(row.answers[0], row.context)):
        return None, max(sentences, key=shared, default=(0, 0))
    best = max(spans, key=lambda span: shared(around(span)))
    return best, around(best)
