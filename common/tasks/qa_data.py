"""The rows that a run trains on, validates on and is scored on."""

import sys
from dataclasses import dataclass
from functools import cached_property

from common.base.hashing import stable_hash
from common.base.terminal import quantity
from common.data.held_out import HeldOut
from common.data.shards import DATA_VERSION
from common.errors import UserError
from common.tasks.qa_rows import Columns, QaRow, QaTable, is_on_hub, read_table


@dataclass(unsafe_hash=True)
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
    version: int = DATA_VERSION

    @cached_property
    def training(self) -> list[QaRow]:
        return self._in_order(self._candidates)

    @cached_property
    def held_out(self) -> list[QaRow]:
        """The rows to validate on, whose answers are spans as in training."""
        if self.validation_path:
            return self._validation.usable(needs_spans=True)
        return [row for row in self._rows if not self.validation_share or row.context in self._held]

    @cached_property
    def tests(self) -> list[QaRow]:
        """The rows to score: every held-out row that has an answer."""
        rows = self._tested.usable(needs_spans=False)
        if self.validation_share and not self.validation_path:
            rows = [row for row in rows if row.context in self._held]
        if self.version > 2:
            return rows
        # Version 2 trained on copies of the validation rows.
        trained = {_compared(row.context) for row in self.training}
        if not (rows := [row for row in rows if _compared(row.context) not in trained]):
            raise UserError(
                "This run was trained on all of its validation rows.",
                "Give other rows to score with data.path=.",
            )
        return rows

    @property
    def skipped(self) -> int:
        """How many rows of the tested files lack a context, a question or an answer."""
        return sum(map(len, self._tested.skipped.values()))

    def held_contexts(self) -> list[str]:
        return _contexts(self._validation.answered if self.validation_path else self.held_out)

    def keep_out(self, held: HeldOut) -> None:
        self._candidates = _apart_from(held, self._candidates)
        self.training = self._in_order(self._candidates)

    @cached_property
    def _candidates(self) -> list[QaRow]:
        """The rows that may be trained on, in the order of their files."""
        if self.version < 3:
            return [r for r in self._rows if self.validation_path or r.context not in self._held]
        contexts = self.held_contexts()
        copies = set(map(_compared, contexts))
        kept = {text for text in _contexts(self._rows) if _compared(text) not in copies}
        rows = [row for row in self._rows if row.context in kept]
        rows = _apart_from(HeldOut.of(map(str.encode, contexts)), rows)
        if self.validation_path and (dropped := len(self._rows) - len(rows)):
            count = quantity(dropped, "row")
            print(f"Not trained on: {count} with text of data.validation_path", file=sys.stderr)
        return rows

    def _in_order(self, rows: list[QaRow]) -> list[QaRow]:
        """Rows of one context stay together, so that `train_rows` needs few different contexts."""
        if not rows:
            raise UserError(
                f"Every row of data.path={self.path} has text that the run validates on.",
                "Add rows about other contexts, or validate on other text.",
            )
        hashes = {context: stable_hash(context) for context in _contexts(rows)}
        return sorted(rows, key=lambda row: hashes[row.context])[: self.train_rows]

    @cached_property
    def _rows(self) -> list[QaRow]:
        return self._table.usable(needs_spans=True)

    @cached_property
    def _table(self) -> QaTable:
        if self.path is None:
            raise UserError(
                "There are no questions to read.",
                "Give rows of context, question and answers as data.path=<files or a Hub id>.",
            )
        is_trained_on = self.validation_share or self.validation_path
        split = self.split or ("train" if is_trained_on else "validation")
        if (self.split or self.subset) and not is_on_hub(self.path):
            raise UserError(
                f"data.split and data.subset are for the Hub, and {self.path} is a local path.",
                "Leave them out, and give the split's own files.",
            )
        return self._read("data.path", self.path, split)

    @cached_property
    def _validation(self) -> QaTable:
        return self._read("data.validation_path", str(self.validation_path), "validation")

    @property
    def _tested(self) -> QaTable:
        return self._validation if self.validation_path else self._table

    @cached_property
    def _held(self) -> set[str]:
        contexts = sorted(_contexts(self._rows), key=stable_hash)
        if len(contexts) < 2:
            raise UserError(
                f"data.path={self.path} has one context, which cannot both train and validate.",
                "Add rows about other contexts, or give data.validation_path=.",
            )
        return set(contexts[-max(1, round(len(contexts) * (self.validation_share or 0))) :])

    def _read(self, key: str, location: str, split: str) -> QaTable:
        columns = Columns(self.context_column, self.question_column, self.answers_column)
        return read_table(key, location, columns, self.subset, split, self.version)


def _contexts(rows: list[QaRow]) -> list[str]:
    return list(dict.fromkeys(row.context for row in rows))


def _compared(context: str) -> str:
    """Copies of a context may differ in their white space."""
    return "".join(context.split())


def _apart_from(held: HeldOut, rows: list[QaRow]) -> list[QaRow]:
    kept = set(held.without(_contexts(rows)))
    return [row for row in rows if row.context in kept]
