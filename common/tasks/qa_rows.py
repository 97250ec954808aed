"""Rows of a context, a question and its answers, from a user's files or from the Hub."""

import glob
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from common.config.values import Values
from common.data.documents import kind_of, read_objects, whole_characters
from common.data.hub import load_split
from common.data.rows import Cell, Rows, header_advice, matching_columns
from common.data.rules import RULES, DataRules
from common.data.shards import find_files
from common.errors import UserError
from common.tasks.answers import spelled_out
from common.tasks.language import language_of

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# In characters. A tokenizer takes about a hundred times a text's size in memory.
LONGEST = {"context": 2**23, "question": 2**18, "answers": 2**18}
# What public datasets call the columns, in the order of preference.
OTHER_NAMES = {
    "context": ("passage", "paragraphs"),
    "question": ("input",),
    "answers": ("answer", "answers_spans"),
}


class QaRow(NamedTuple):
    context: str
    question: str
    answers: tuple[str, ...]  # alternatives, first those in the context. Empty if unanswerable.


class Columns(NamedTuple):
    context: str
    question: str
    answers: str

    def names(self, role: str) -> tuple[str, ...]:
        name = getattr(self, role)
        return (name, *(OTHER_NAMES[role] if name == role else [name.replace("answers", "answer")]))


@dataclass(frozen=True)
class QaTable:
    """The rows of one location.

    Args:
        answered: every row that has a context, a question and an answer, in the order of the files.
        with_spans: those whose answer occurs in the context, and so can be trained on.
        scored: the `answered` rows, and those that are marked as having no answer.
        titles: by context, its article's `title`, if the rows have that column.
        skipped: the locations of the unusable rows, by reason.
        spanless: the locations of the rows that are `answered` and not `with_spans`.
        unanswerable: the locations of the rows that are `scored` and not `answered`.
    """

    name: str
    answered: list[QaRow] = field(default_factory=list)
    with_spans: list[QaRow] = field(default_factory=list)
    scored: list[QaRow] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    spanless: list[str] = field(default_factory=list)
    unanswerable: list[str] = field(default_factory=list)

    def usable(self, needs_spans: bool) -> list[QaRow]:
        """Return the rows to train on or to score, and say how many others there are."""
        rows = self.with_spans if needs_spans else self.scored
        untrainable = {
            "an answer that is not in the context": self.spanless,
            "a question that is marked as unanswerable": self.unanswerable,
        }
        reasons = (self.skipped | (untrainable if needs_spans else {})).items()
        counts = [f"{len(at):,} with {why} (the first at {at[0]})" for why, at in reasons if at]
        if not rows:
            raise UserError(
                f"{self.name} has no usable rows" + "".join(f"; {each}" for each in counts) + ".",
                "Each row needs a context, a question and an answer. For training, the answer must "
                "occur in the context.",
            )
        for count in counts:
            print(f"Skipped rows: {count}", file=sys.stderr)
        return rows


def read_table(
    key: str,
    location: str,
    columns: Columns,
    subset: str | None,
    split: str,
    rules: DataRules = RULES,
) -> QaTable:
    """Read files, or a dataset on the Hub.

    Args:
        key: the config key that gave `location`.
        subset: of a dataset on the Hub.
        split: of a dataset on the Hub, or of a folder that has splits.
    """
    table = QaTable(f"{key}={location}")
    language = language_of(rules)
    for where, row in flattened(_rows(key, location, columns, subset, split, rules)):
        context, question = (_text(row, role, columns, where) for role in ("context", "question"))
        value, what = _value(row, "answers", columns, where), f"{where}: `{columns.answers}`"
        given = list(language.answers_in(value, context, what))
        if rules.any_script:  # MuSiQue's alternatives
            given += language.answers_in(row.get("answer_aliases"), context, what)
        answers = [_clean(_short(answer, "answers", where)) for answer in given]
        is_span = {a: bool(language.occurrences(a, context)) for a in answers if a}
        is_unanswerable = not is_span and _is_marked_unanswerable(row, value)
        parts = {"context": context, "question": question, "answer": is_span or is_unanswerable}
        if lacking := [name for name, part in parts.items() if not part]:
            table.skipped[f"no {lacking[0]}"].append(where)
            continue
        spans_first = sorted(is_span, key=lambda answer: not is_span[answer])
        table.scored.append(QaRow(context, question, tuple(spans_first)))
        if title := _optional(row, "title"):
            table.titles.setdefault(context, str(title).strip().casefold())
        if is_unanswerable:
            table.unanswerable.append(where)
            continue
        table.answered.append(table.scored[-1])
        if any(is_span.values()):
            table.with_spans.append(table.answered[-1])
        else:
            table.spanless.append(where)
    return table


def _is_marked_unanswerable(row: Values, answers: object) -> bool:
    """SQuAD v2's files have a flag, and its copy on the Hub has no texts. A blank is no mark."""
    if isinstance(answers, Cell):
        answers = spelled_out(answers, "The answers")
    is_flagged = str(_optional(row, "is_impossible")).strip().lower() in ("true", "1", "1.0")
    return is_flagged or (isinstance(answers, dict) and answers.get("text") == [])


def _optional(row: Values, column: str) -> object:
    """A missing column is no error here, so its name may also be written in words."""
    spellings = dict.fromkeys([column, column.replace("_", " ")])
    return next((row[name] for each in spellings for name in matching_columns(row, each)), None)


def is_on_hub(location: str) -> bool:
    path = Path(location).expanduser()
    is_local = kind_of(path) or (path.parent.is_dir() and any(glob.iglob(str(path))))  # noqa: PTH207
    return bool(HUB_ID.fullmatch(location)) and not is_local


def _rows(
    key: str, location: str, columns: Columns, subset: str | None, split: str, rules: DataRules
) -> Rows:
    if is_on_hub(location):
        found = load_split(location, subset, split, f"Or give files as {key}=.")
        yield from ((f"{location}, row {number}", row) for number, row in enumerate(found, 1))
        return
    for file in find_files(key, location, None, rules, held_out=split != "train"):
        yield from read_objects(file, columns.names("question"))


def flattened(rows: Rows) -> Rows:
    """SQuAD's own files nest questions in paragraphs, those in articles, and those in `data`."""
    for where, row in rows:
        if row.keys() == {"header"}:  # MRQA's first line, which names the dataset
            continue
        if (
            name := next((n for n in ("data", "paragraphs", "qas") if _nests(row, n)), None)
        ) is None:
            yield where, row
        else:
            shared = {key: value for key, value in row.items() if key != name}
            inner = enumerate(row[name], 1)
            yield from flattened((f"{where}, {name} {n}", shared | item) for n, item in inner)


def _nests(row: Values, name: str) -> bool:
    if not isinstance(items := row.get(name), list):
        return False
    is_leaf = name != "qas" and matching_columns(row, "question")
    return not is_leaf and all(isinstance(item, dict) for item in items)


def _value(row: Values, role: str, columns: Columns, where: str) -> object:
    found = next(filter(None, (matching_columns(row, name) for name in columns.names(role))), [])
    if len(found) != 1:
        raise UserError(
            f"{where} has no single column `{getattr(columns, role)}`; "
            f"it has {', '.join(row) or 'none'}.",
            f"Name the column that holds the {role} with data.{role}_column=.{header_advice(row)}",
        )
    return row[found[0]]


def _text(row: Values, role: str, columns: Columns, where: str) -> str:
    value = _value(row, role, columns, where)
    if role == "context" and isinstance(value, list | dict):
        with suppress(TypeError):
            value = "\n\n".join(_paragraphs(value))
    if not isinstance(value, str | None):
        raise UserError(
            f"{where}: `{getattr(columns, role)}` holds {type(value).__name__}, not text.",
            f"Save it as text, or name another column with data.{role}_column=.",
        )
    return _clean(_short(value or "", role, where))


def _paragraphs(value: list[Any] | Values) -> Iterator[str]:
    """Yield HotpotQA's or MuSiQue's paragraphs, each below its title, or raise TypeError."""
    for paragraph in _by_row(value) if isinstance(value, dict) else value:
        match paragraph:
            case str(text):
                yield text
            case (
                [str(title), body]
                | {"title": str(title), "sentences": body}
                | {"title": str(title), "paragraph_text": body}
            ):
                sentences = [body] if isinstance(body, str) else body
                yield f"{title}\n{' '.join(map(str.strip, sentences))}"
            case _:
                raise TypeError


def _by_row(columns: Values) -> Iterator[Values]:
    """The Hub stores a list of objects as an object of lists."""
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False))


def _short(text: str, role: str, where: str) -> str:
    if len(text) > LONGEST[role]:
        raise UserError(
            f"{where} has {len(text):,} characters in its {role}; the limit is {LONGEST[role]:,}.",
            "Shorten the row, or remove it.",
        )
    return text


@lru_cache(8)  # so that the rows about one context share its string
def _clean(text: str) -> str:
    return re.sub(r"\r\n?", "\n", whole_characters(text)).strip()
