"""The rows that a run trains on, validates on and is scored on."""

import sys
from functools import cached_property

from common.base.hashing import stable_hash
from common.base.terminal import quantity
from common.config.data import QaSettings
from common.data.held_out import HeldOut
from common.data.rules import RULES, DataRules
from common.errors import UserError
from common.tasks.qa_rows import Columns, QaRow, QaTable, is_on_hub, read_table


class QaData:
    """Reads each file when its rows are first asked for."""

    def __init__(self, keys: QaSettings, rules: DataRules = RULES) -> None:
        self.keys, self.rules = keys, rules

    @cached_property
    def training(self) -> list[QaRow]:
        return self._in_order(self._candidates)

    @cached_property
    def held_out(self) -> list[QaRow]:
        """The rows to validate on, whose answers are spans as in training."""
        if self.keys.validation_path:
            return self._validation.usable(needs_spans=True)
        if self.keys.validation_share:
            return [row for row in self._rows if row.context in self._held]
        return self._rows

    @cached_property
    def tests(self) -> list[QaRow]:
        """The rows to score: every held-out row that has an answer, or is marked as having none."""
        rows = self._tested.usable(needs_spans=False)
        if self.keys.validation_path:
            rows = self._held_validation
        elif self.keys.validation_share:
            rows = [row for row in rows if row.context in self._held]
        if self.rules.filters_held_out:
            return rows
        # The run may have trained on copies of its validation rows.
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
        lacking = sum(map(len, self._tested.skipped.values()))
        if not self.keys.validation_path:
            return lacking
        return lacking + len(self._validation.scored) - len(self._held_validation)

    def titles(self, training: bool) -> dict[str, str]:
        return (self._table if training else self._tested).titles

    def held_contexts(self) -> list[str]:
        return _contexts(self._validation.answered if self.keys.validation_path else self.held_out)

    def keep_out(self, held: HeldOut) -> None:
        self._candidates = _apart_from(held, self._candidates)
        self.training = self._in_order(self._candidates)

    @cached_property
    def _candidates(self) -> list[QaRow]:
        """The rows that may be trained on, in the order of their files."""
        if not self.rules.filters_held_out:
            held = () if self.keys.validation_path else self._held
            return [row for row in self._rows if row.context not in held]
        contexts = self.held_contexts()
        copies = set(map(_compared, contexts))
        kept = {text for text in _contexts(self._rows) if _compared(text) not in copies}
        rows = [row for row in self._rows if row.context in kept]
        rows = _apart_from(HeldOut.of(map(str.encode, contexts)), rows)
        if self.keys.validation_path and (dropped := len(self._rows) - len(rows)):
            count = quantity(dropped, "row")
            print(f"Not trained on: {count} with text of data.validation_path", file=sys.stderr)
        return rows

    def _in_order(self, rows: list[QaRow]) -> list[QaRow]:
        """Rows of one context stay together, so that `train_rows` needs few different contexts."""
        if not rows:
            raise UserError(
                f"Every row of data.path={self.keys.path} has text that the run validates on.",
                "Add rows about other contexts, or validate on other text.",
            )
        hashes = {context: stable_hash(context) for context in _contexts(rows)}
        return sorted(rows, key=lambda row: hashes[row.context])[: self.keys.train_rows]

    @cached_property
    def _rows(self) -> list[QaRow]:
        return self._table.usable(needs_spans=True)

    @cached_property
    def _table(self) -> QaTable:
        if self.keys.path is None:
            raise UserError(
                "There are no questions to read.",
                "Give rows of context, question and answers as data.path=<files or a Hub id>.",
            )
        is_trained_on = self.keys.validation_share or self.keys.validation_path
        split = self.keys.split or ("train" if is_trained_on else "validation")
        if (self.keys.split or self.keys.subset) and not is_on_hub(self.keys.path):
            raise UserError(
                f"data.split and data.subset are for the Hub, and {self.keys.path} is local.",
                "Leave them out, and give the split's own files.",
            )
        return self._read("data.path", self.keys.path, split)

    @cached_property
    def _validation(self) -> QaTable:
        return self._read("data.validation_path", str(self.keys.validation_path), "validation")

    @cached_property
    def _held_validation(self) -> list[QaRow]:
        """A context whose questions are all unanswerable has not been kept from training."""
        held = set(self.held_contexts())
        return [row for row in self._validation.scored if row.context in held]

    @property
    def _tested(self) -> QaTable:
        return self._validation if self.keys.validation_path else self._table

    @cached_property
    def _held(self) -> set[str]:
        contexts = sorted(_contexts(self._rows), key=stable_hash)
        if len(contexts) < 2:
            raise UserError(
                f"data.path={self.keys.path} has one context, and validation needs another.",
                "Add rows about other contexts, or give data.validation_path=.",
            )
        return set(contexts[-max(1, round(len(contexts) * (self.keys.validation_share or 0))) :])

    def _read(self, key: str, location: str, split: str) -> QaTable:
        keys = self.keys
        columns = Columns(keys.context_column, keys.question_column, keys.answers_column)
        return read_table(key, location, columns, keys.subset, split, self.rules)


def _contexts(rows: list[QaRow]) -> list[str]:
    return list(dict.fromkeys(row.context for row in rows))


def _compared(context: str) -> str:
    """Copies of a context may differ in their white space."""
    return "".join(context.split())


def _apart_from(held: HeldOut, rows: list[QaRow]) -> list[QaRow]:
    kept = set(held.without(_contexts(rows)))
    return [row for row in rows if row.context in kept]
