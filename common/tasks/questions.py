"""A user's questions to a model: from a file, and with the start that their answers need."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from common.base.files import rereadable
from common.data.documents import READERS, kind_of, read_objects, read_text, whole_characters
from common.data.rows import Wanted, header_advice
from common.errors import UserError, require_text
from common.tasks.example import Question
from common.tasks.qa_rows import LONGEST, OTHER_NAMES, flattened
from common.tasks.wording import WORDINGS, needle_wording

HEADERS = ("question", "questions")


def read_questions(location: str) -> list[str]:
    """Return a text file's lines, or a table's column `question`."""
    path = Path(location).expanduser()
    with rereadable(path) as file:
        located = _cells(file) if kind_of(path) in READERS else _lines(file)
        questions = [require_question(text.strip(), at) for at, text in located if text.strip()]
    if not questions:
        raise UserError(f"{location} holds no question.", "Put one on each line.")
    return questions


def require_question(question: str, where: str = "The question") -> str:
    """Return `question`, unless it is blank, or so long that tokenizing it could fail."""
    if not question.strip():
        raise UserError("The question is empty.", 'Add question="...".')
    if len(question) > LONGEST["question"]:
        raise UserError(
            f"{where} has more than {LONGEST['question']:,} characters.",
            "Write long text to the memory, and keep the question short.",
        )
    return require_text("question", question)


def as_trained(
    question: str, prefix: str, prefixes: tuple[str, str], data: Mapping[str, Any]
) -> Question:
    """Return a user's question and the start of its answer, worded as in a model's training.

    Args:
        prefixes: what that training put before each question, and before each answer.
        data: its `data` keys.
    """
    require_text("question", require_question(question) + prefix)
    before_question, before_answer = prefixes
    prefix = prefix or before_answer or answer_start(question, data)
    if not question.startswith(before_question):
        question = f"{before_question} {question}"
    if not prefix.startswith(before_answer):
        prefix = f"{before_answer} {prefix}".rstrip()
    return Question(question, prefix, ())


def answer_start(question: str, data: Mapping[str, Any]) -> str:
    """Return what training on the `data` keys put before the answer, if it was on RULER's tasks.

    A model that always continued such a start does not know where a bare answer ends.
    """
    parts = [data, *(data.get("sources") or {}).values()]
    if (keys := next((part for part in parts if part.get("wording") in WORDINGS), None)) is None:
        return ""
    kinds = product((False, True), repeat=2)
    wordings = [needle_wording(keys["wording"], plural, uuids) for plural, uuids in kinds]
    starts = {each.needle_question: each.needle_prefix for each in wordings}
    usual = wordings[0]
    for template, start in (starts | {usual.words_question: usual.words_prefix}).items():
        pattern = re.escape(template.rstrip("?")).replace(re.escape("{key}"), "(?P<key>.+?)")
        if asked := re.fullmatch(pattern + r"\??", " ".join(question.split()), re.IGNORECASE):
            return start.format(**asked.groupdict())
    if keys.get("tasks") == ["fwe"]:
        return usual.words_prefix
    return usual.needle_prefix.replace(" for {key}", "")


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    lines = enumerate("".join(read_text(path)).replace("\ufeff", "").split("\n"), 1)
    filled = [(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    # A column that was saved as text keeps its header.
    has_header = bool(filled and Wanted(HEADERS).among([filled[0][1]]))
    return iter(filled[has_header:])


def _cells(path: Path) -> Iterator[tuple[str, str]]:
    wanted = Wanted((*HEADERS, *OTHER_NAMES["question"]))
    for where, row in flattened(read_objects(path, wanted.names)):
        columns = wanted.among([*row])
        if not columns or not isinstance(text := row[columns[0]], str | None):
            raise UserError(
                f"{where} has no column `question` of text; it has {', '.join(row)}.",
                f"Rename the column, or put one question on each line of a .txt file."
                f"{header_advice(row)}",
            )
        yield where, whole_characters(text or "")
