"""Questions about a text, as in SQuAD. Training needs answers that are spans of it.

    qa_sentence    the sentence that holds the answer
    qa_paragraph   the row's whole context
    qa_document    that context among those of other rows, up to the length
    qa_followed    that document, and then a second text of the same length
    qa_absent      a document of other articles, so that the question must be declined

Test rows come in an order that the seed shuffles, since neighbours in a file share their context.
Example i asks the same question in every task, and at every length.
"""

import random
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple

from common.base.hashing import digest
from common.config.data import QaSettings
from common.config.values import Values
from common.data.held_out import HeldOut
from common.errors import UserError
from common.tasks import declining
from common.tasks.example import Example, Question
from common.tasks.language import Language, language_of
from common.tasks.prompts import Prompts
from common.tasks.qa_data import QaData
from common.tasks.qa_documents import BETWEEN, Filler
from common.tasks.qa_pool import Pool
from common.tasks.qa_rows import QaRow
from common.tasks.sentences import Span
from common.tasks.task import CANDIDATES, Request, Split, Task, shuffled

DOCUMENTS = ("qa_document", "qa_followed", "qa_absent")  # the tasks that have a length


class Asked(NamedTuple):
    """An example before its document is drawn."""

    context: str  # empty in `qa_absent`
    questions: tuple[Question, ...]
    answered: list[QaRow]  # the rows that `context` answers
    absent: list[QaRow]  # and those that nothing in the document may answer


class Document(NamedTuple):
    parts: list[str]
    depth: float | None = None  # of the context, if one example has the document to itself
    second: str | None = None  # the text that follows it


class Qa(Task):
    names = ("qa_sentence", "qa_paragraph", *DOCUMENTS)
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
        self.absent_share = self.data.keys.absent_share if request.for_training else 0.0
        self.joined = self.data.keys.contexts if request.for_training else [1]
        self.per_document = request.questions_per_document
        self.has_unanswerable = not all(row.answers for row in self.held_out)
        self.settings = self._settings(request)
        self._filler = Filler(prompts.tokenizer, self.data.rules)
        self._pool = cache(self._pool_of)
        self._asked = lru_cache(2**11)(self._draw_questions)
        self._document = lru_cache(4)(self._draw_document)
        self._prompt_tokens = lru_cache(2**11)(prompts.count)
        # The first example of each document so far, by split and length.
        self._firsts: dict[tuple[Split, int], list[int]] = defaultdict(lambda: [0])
        if name not in DOCUMENTS and (request.lengths or self.per_document > 1):
            key = "lengths" if request.lengths else "questions_per_document"
            raise UserError(
                f"{name} has no length to set, and no document.",
                f"Leave out eval.{key}, or use it with eval.tasks=qa_document.",
            )

    def _settings(self, request: Request) -> Values:
        """Each of the later settings is there only where it changes an example or a score."""
        keys, rows = self.data.keys, self.held_out
        settings: Values = {"data": digest(rows), "seed": request.seed}
        settings["prefixes"] = [keys.question_prefix, keys.answer_prefix]
        if self.absent_share:
            settings["absent_share"] = self.absent_share
        if self.joined != [1]:
            settings["contexts"] = self.joined
        if self.per_document > 1:
            settings["questions_per_document"] = self.per_document
        if self.name == "qa_absent" or self.absent_share or self.has_unanswerable:
            titles = self.data.titles(training=False)
            settings["titles"] = digest([titles.get(row.context) for row in rows])
        if not request.for_training and any(declining.rewards_declining(r.answers) for r in rows):
            settings["declined_scores"] = 0
        return settings

    @classmethod
    def read(cls, request: Request) -> QaData:
        """Read the held-out rows, once for all the tasks of a command. It needs no tokenizer."""
        data = request.read_once(QaData, request.settings(QaSettings))
        _ = data.held_out if request.for_training else data.tests
        return data

    def default_length(self, context: int) -> int | None:
        return context if self.name in DOCUMENTS else None

    def training_digest(self) -> str:
        return digest(self.data.training)

    def held_out_texts(self) -> Iterable[str]:
        return self.data.held_contexts()

    def keep_out(self, held: HeldOut) -> None:
        self.data.keep_out(held)
        for drawn in (self._pool, self._asked, self._document):
            drawn.cache_clear()

    def example(self, split: Split, index: int, length: int | None) -> Example:
        if self.name == "qa_paragraph" and self.joined != [1]:
            return self._several(split, index)
        asked = self._asked(split, index)
        if self.name not in DOCUMENTS:
            return Example(asked.context, asked.questions)
        assert length is not None
        sharing = self._sharing(split, index, length)
        parts, depth, second = self._document(split, sharing, length)
        if depth is None and asked.context:
            depth = (parts.index(asked.context) + 0.5) / len(parts)
        text = BETWEEN.join(parts)
        source, is_shared = asked.context if asked.answered else None, len(sharing) > 1
        example = Example(text, asked.questions, depth=depth, source=source, is_shared=is_shared)
        if second is None:
            return example
        return replace(example, context=text + BETWEEN + second, texts=(text, second))

    def _several(self, split: Split, index: int) -> Example:
        """Join the contexts of consecutive examples, so that each distracts from the others."""
        rounds, turn = divmod(index, len(self.joined))
        first = rounds * sum(self.joined) + sum(self.joined[:turn])
        parts = [self._asked(split, first + number) for number in range(self.joined[turn])]
        contexts, pool = dict.fromkeys(x.context for x in parts), self._pool(split.name == "train")
        # Another part may answer what is absent from this one.
        answerable = {
            self._declined(row)
            for part in parts
            for row in part.absent
            if not all(pool.is_unrelated(text, row) for text in contexts if text != part.context)
        }
        questions = tuple(x for part in parts for x in part.questions if x not in answerable)
        if not questions:
            return Example(parts[0].context, parts[0].questions)
        return Example(BETWEEN.join(contexts), questions)

    def swap_candidates(self, index: int, length: int | None) -> Iterable[int]:
        """Of the examples that share a document, the first stands for all."""
        if self.per_document == 1 or length is None:
            yield from super().swap_candidates(index, length)
            return
        split, rows = self.test_split, len(self.held_out)
        firsts = self._firsts[split, length]
        own = firsts.index(self._sharing(split, index, length).start)
        for other in (own ^ 1, *range(CANDIDATES)):
            while len(firsts) <= other and firsts[-1] < rows:
                self._sharing(split, firsts[-1], length)
            if other < len(firsts) and firsts[other] < rows:
                yield firsts[other]

    def sort_key(self, index: int) -> tuple[int, str]:
        """A batch's contexts then need little padding, and a memory writes each of them once."""
        context = "" if self.name in DOCUMENTS else self._asked(self.test_split, index).context
        return -len(context), context

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        return declining.score_or_decline(example.question.answers, _first_line(prediction))

    def further_scores(self, sample: Values) -> dict[str, float]:
        answers, line = sample["answers"], _first_line(sample["prediction"])
        if not answers:
            return {"declined": float(declining.declines(line))}
        scores = {"wrongly_declined": float(declining.is_wrongly_declined(answers, line))}
        if self.has_unanswerable:  # the other scores are means over both kinds of question
            scores |= {f"answerable_{metric}": value for metric, value in sample["scores"].items()}
        return scores

    def _pool_of(self, training: bool) -> Pool:
        rows = self.data.training if training else self.held_out
        return Pool(rows, self.questions, self.data.titles(training))

    def _draw_questions(self, split: Split, index: int) -> Asked:
        pool = self._pool(split.name == "train")
        epoch, place = divmod(index, len(pool.groups))
        group = pool.groups[shuffled(len(pool.groups), f"{split}/{epoch}")[place]]
        if self.name == "qa_absent":
            return Asked("", tuple(map(self._declined, group)), [], group)
        contexts, questions = map(list, zip(*map(self._as_given, group), strict=True))
        others = self._absent_rows(split, index, group) if self.absent_share else {}
        for turn, row in others.items():
            questions[turn] = self._declined(row)
        own = [row for turn, row in enumerate(group) if turn not in others]
        answered = [row for row in own if row.answers]
        absent = [*others.values(), *(row for row in own if not row.answers)]
        return Asked(contexts[0], tuple(questions), answered, absent)

    def _absent_rows(self, split: Split, index: int, group: list[QaRow]) -> dict[int, QaRow]:
        """Return the rows of other articles that replace some of the group's, by their turn."""
        generator = random.Random(f"{split}/{index}/absent")
        turns = [turn for turn in range(len(group)) if generator.random() < self.absent_share]
        rows = self._pool(split.name == "train").absent_from(group[0].context, generator)
        found = dict(zip(turns, rows, strict=False))
        if turns and not found and split.name == "train":  # validation may have a single context
            raise UserError(
                f"data.absent_share needs a question that `{group[0].context[:40]}...` does not "
                "answer, and every row has its title, one of its questions or an answer in it.",
                "Add rows about other articles, or leave the key out.",
            )
        return found

    def _as_given(self, row: QaRow) -> tuple[str, Question]:
        answer, sentence = _answer_and_sentence(row, self.language)
        first, last = sentence if self.name == "qa_sentence" else (0, len(row.context))
        if not row.answers:
            return row.context[first:last], self._declined(row)
        target = f" {row.answers[0]}"
        if answer:  # with the context's own spacing, it has the context's own tokens
            start, end = answer
            is_spaced = start > first and row.context[start - 1] == " "
            target = " " * is_spaced + row.context[start:end]
        return row.context[first:last], self._question(row.question, row.answers, target)

    def _declined(self, row: QaRow) -> Question:
        return self._question(row.question, (), f" {declining.UNKNOWN}")

    def _question(self, text: str, answers: tuple[str, ...], target: str) -> Question:
        keys = self.data.keys
        text = f"{keys.question_prefix} {text}".lstrip()
        return Question(text, keys.answer_prefix, answers, target)

    def _sharing(self, split: Split, index: int, length: int) -> range:
        """Return the examples that share a document with example `index`, which is among them."""
        if self.per_document == 1:
            return range(index, index + 1)
        firsts = self._firsts[split, length]
        while firsts[-1] <= index:
            first = firsts[-1]
            sharers = [self._asked(split, first)]
            for other in range(first + 1, min(first + self.per_document, len(self.held_out))):
                if not self._can_share(more := [*sharers, self._asked(split, other)], length):
                    break
                sharers = more
            firsts.append(first + len(sharers))
        after = bisect_right(firsts, index)
        return range(firsts[after - 1], firsts[after])

    def _can_share(self, sharers: list[Asked], length: int) -> bool:
        pool = self._pool(False)
        absent = [row for asked in sharers for row in asked.absent]
        if self.name == "qa_absent":  # half of the articles are left to make the document of
            return 2 * len({pool.article(row.context) for row in absent}) <= pool.articles
        contexts = {asked.context for asked in sharers}
        pairs = ((text, row) for text in contexts for row in absent if text != row.context)
        return self._room(sharers, length) >= 0 and all(pool.is_unrelated(*p) for p in pairs)

    def _room(self, sharers: Sequence[Asked], length: int) -> int:
        """Return the tokens that are left beside the contexts, a question and its answer."""
        first, *others = dict.fromkeys(asked.context for asked in sharers)
        prompt = max(self._prompt_tokens(Example(first, asked.questions)) for asked in sharers)
        return length - self.max_new_tokens - prompt - sum(map(self._filler.tokens, others))

    def _draw_document(self, split: Split, sharing: range, length: int) -> Document:
        pool, generator = self._pool(split.name == "train"), random.Random(f"{split}/{sharing[0]}")
        sharers = [self._asked(split, index) for index in sharing]
        own = list(dict.fromkeys(asked.context for asked in sharers))
        absent = list(chain.from_iterable(asked.absent for asked in sharers))

        def admits(text: str) -> bool:
            return text not in own and all(pool.is_unrelated(text, row) for row in absent)

        room = self._room(sharers, length)
        if self.name == "qa_absent":
            if text := self._filler.whole(pool.contexts, admits, room, generator):
                return Document([text])
            raise UserError(
                f"qa_absent has no context for example {sharing[0]}: each has its title, its "
                "question or its answer.",
                "Add rows about other articles, or lower eval.questions_per_document.",
            )
        parts = self._filler.fill(pool.contexts, admits, room, generator)
        for context in own:
            depth = generator.random()
            parts.insert(int(depth * (len(parts) + 1)), context)
        document = Document(parts, depth if len(sharing) == 1 else None)
        if self.name != "qa_followed":
            return document
        answered, first = [row for asked in sharers for row in asked.answered], set(parts)

        def is_new(text: str) -> bool:
            repeats = text in first or any(pool.may_answer(text, row) for row in answered)
            return admits(text) and not repeats

        if second := self._filler.whole(pool.contexts, is_new, length, generator):
            return document._replace(second=second)
        raise UserError(
            f"qa_followed has no second text for example {sharing[0]}: each context is in the "
            "first, or has its question or its answer.",
            "Add rows about other contexts, or give a shorter length.",
        )


def _first_line(prediction: str) -> str:
    """A model that was not trained to stop continues on a new line after its answer."""
    return prediction.strip().partition("\n")[0]


def _answer_and_sentence(row: QaRow, language: Language) -> tuple[Span | None, Span]:
    """Of the answer's occurrences, take the one whose sentence shares most with the question.

    A row whose answer is no span, such as "yes", or that has none, gets the best sentence of all.
    """
    sentences = language.sentence_spans(row.context)
    asked = set(language.plain_words(row.question))
    starts, ends = [start for start, _ in sentences], [end for _, end in sentences]

    @cache
    def shared(sentence: Span) -> int:
        return len(asked.intersection(language.plain_words(row.context[slice(*sentence)])))

    def around(span: Span) -> Span:
        return starts[bisect_right(ends, span[0])], ends[bisect_left(starts, span[1]) - 1]

    if not (spans := row.answers and language.occurrences(row.answers[0], row.context)):
        return None, max(sentences, key=shared, default=(0, 0))
    best = max(spans, key=lambda span: shared(around(span)))
    return best, around(best)
