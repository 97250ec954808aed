"""Questions whose answers are spans of a text, as in SQuAD.

    qa_sentence    the sentence that holds the answer
    qa_paragraph   the row's whole context
    qa_document    that context among those of other rows, up to the length

Test rows come in an order that the seed shuffles, since neighbours in a file share their context.
"""

import random
from dataclasses import dataclass, fields
from functools import cache, cached_property, lru_cache
from itertools import cycle, groupby

from common.errors import UserError
from common.hashing import digest, stable_hash
from common.tasks.example import Example, Question
from common.tasks.overlap import best_f1, exact_match, words_of
from common.tasks.prompts import Prompts
from common.tasks.qa_rows import Columns, QaRow, is_on_hub, occurrences, read_qa
from common.tasks.sentences import sentence_spans
from common.tasks.task import Request, Split, Task, shuffled

MOST_MISSES = 8  # a document is full after this many contexts did not fit


@dataclass(frozen=True)
class QaData:
    """`common.config.data.Qa` explains each key. With no `validation_share`, all rows are tests."""

    path: str | None = None
    subset: str | None = None
    split: str | None = None
    validation_path: str | None = None
    validation_share: float | None = None
    context_column: str = "context"
    question_column: str = "question"
    answers_column: str = "answers"
    train_rows: int | None = None
    question_prefix: str = "Question:"
    answer_prefix: str = "Answer:"

    @cached_property
    def training(self) -> list[QaRow]:
        """Rows of one context stay together, so that `train_rows` needs few different contexts."""
        rows = [row for row in self._rows if self.validation_path or row.context not in self._held]
        return sorted(rows, key=lambda row: stable_hash(row.context))[: self.train_rows]

    @cached_property
    def held_out(self) -> list[QaRow]:
        if self.validation_path:
            return self._read("data.validation_path", self.validation_path, "validation")
        return [row for row in self._rows if not self.validation_share or row.context in self._held]

    @cached_property
    def _rows(self) -> list[QaRow]:
        if self.path is None:
            raise UserError(
                "There are no questions to read.",
                "Give rows of context, question and answers as data.path=<files or a Hub id>.",
            )
        split = self.split or ("train" if self.validation_share else "validation")
        if (self.split or self.subset) and not is_on_hub(self.path):
            raise UserError(
                f"data.split and data.subset are for the Hub, and {self.path} is a local path.",
                "Leave them out, and give the split's own files.",
            )
        return self._read("data.path", self.path, split)

    @cached_property
    def _held(self) -> set[str]:
        contexts = sorted({row.context for row in self._rows}, key=stable_hash)
        if len(contexts) < 2:
            raise UserError(
                f"data.path={self.path} has one context, which cannot both train and validate.",
                "Add rows about other contexts, or give data.validation_path=.",
            )
        return set(contexts[-max(1, round(len(contexts) * (self.validation_share or 0))) :])

    def _read(self, key: str, location: str, split: str) -> list[QaRow]:
        columns = Columns(self.context_column, self.question_column, self.answers_column)
        return read_qa(key, location, columns, self.subset, split)


class Qa(Task):
    names = ("qa_sentence", "qa_paragraph", "qa_document")
    default_names = ("qa_paragraph",)
    trains = True
    room = 32
    typical_length = 512
    answers_are_spans = True
    data_keys = tuple(field.name for field in fields(QaData))

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        given = {k: v for k, v in request.data.items() if k in self.data_keys and v is not None}
        self.data = request.shared.setdefault(data := QaData(**given), data)
        self.count = request.count(len(self.data.held_out))
        self.questions = 1 if name == "qa_sentence" else request.questions or 1
        self._tokens, self._groups = lru_cache(2**16)(self._count), cache(self._grouped)
        self.settings = {"data": digest(self.data.held_out), "seed": request.seed}
        self.settings |= {"prefixes": [self.data.question_prefix, self.data.answer_prefix]}
        if request.lengths and name != "qa_document":
            raise UserError(
                f"{name} has no length to set.",
                "Leave out eval.lengths, or use it with eval.tasks=qa_document.",
            )

    def default_length(self, context: int) -> int | None:
        return context if self.name == "qa_document" else None

    def training_digest(self) -> str:
        return digest(self.data.training)

    def example(self, split: Split, index: int, length: int | None) -> Example:
        rows = self.data.training if split.name == "train" else self.data.held_out
        groups = self._groups(split.name == "train")
        epoch, place = divmod(index, len(groups))
        group = groups[shuffled(len(groups), f"{split}/{epoch}")[place]]
        contexts, questions = zip(*map(self._asked, group), strict=True)
        if self.name != "qa_document":
            return Example(contexts[0], questions)
        assert length is not None
        generator = random.Random(f"{split}/{index}")
        room = length - self.room - self.prompts.count(Example(contexts[0], questions))
        parts, depth = self._others(rows, contexts[0], room, generator), generator.random()
        parts.insert(int(depth * (len(parts) + 1)), contexts[0])
        return Example("\n\n".join(parts), questions, depth=depth)

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        """A model that was not trained to stop continues on a new line after its answer."""
        answers, line = example.question.answers, prediction.strip().partition("\n")[0]
        return exact_match(answers, line) | best_f1(answers, line)

    def _grouped(self, training: bool) -> list[list[QaRow]]:
        """Return the rows of each example, which share their context."""
        rows, size = self.data.training if training else self.data.held_out, self.questions
        runs = (list(run) for _, run in groupby(rows, lambda row: row.context))
        return [run[first : first + size] for run in runs for first in range(0, len(run), size)]

    def _asked(self, row: QaRow) -> tuple[str, Question]:
        (start, end), sentence = _answer_and_sentence(row)
        first, last = sentence if self.name == "qa_sentence" else (0, len(row.context))
        # With the context's own spacing, the answer has the context's own tokens.
        target = " " * (start > first and row.context[start - 1] == " ") + row.context[start:end]
        text = f"{self.data.question_prefix} {row.question}".lstrip()
        return row.context[first:last], Question(text, self.data.answer_prefix, row.answers, target)

    def _others(
        self, rows: list[QaRow], own: str, room: int, generator: random.Random
    ) -> list[str]:
        """Return other contexts that fit into `room` tokens. They repeat if there are too few."""
        others = [text for text in dict.fromkeys(row.context for row in rows) if text != own]
        if not others:
            raise UserError("qa_document needs rows about more than one context.", "Add some.")
        generator.shuffle(others)
        chosen, misses = [], 0
        for text in cycle(others):
            if (tokens := self._tokens(text)) <= room:
                chosen.append(text)
                room -= tokens
            elif (misses := misses + 1) == MOST_MISSES:
                break
        return chosen

    def _count(self, context: str) -> int:
        return len(self.prompts.tokenizer.encode(f"{context}\n\nA")) - 1


def _answer_and_sentence(row: QaRow) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of the answer's occurrences, take the one whose sentence shares most with the question."""
    sentences, asked = sentence_spans(row.context), set(words_of(row.question))

    def around(start: int, end: int) -> tuple[int, int]:
        touched = [span for span in sentences if span[0] < end and start < span[1]]
        return touched[0][0], touched[-1][1]

    pairs = [(span, around(*span)) for span in occurrences(row.answers[0], row.context)]
    return max(pairs, key=lambda pair: len(asked & set(words_of(row.context[slice(*pair[1])]))))
