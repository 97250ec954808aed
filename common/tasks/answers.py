"""A row's answers as they were typed, and where they stand in its context."""

import ast
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from math import isfinite

from common.data.rows import DECODER, Cell
from common.errors import UserError
from common.tasks.scripts import is_word_boundary
from common.tasks.sentences import Span

# Where an object holds its answers: in SQuAD, DROP and TriviaQA.
ANSWER_FIELDS = ("text", "spans", "value", "aliases")
AS_TYPED = str.maketrans("‘’“”–—", "''\"\"--")  # what a word processor replaces
TRUTHS = {"true": "yes", "false": "no"}  # as CSV holds them


def occurrences(answer: str, context: str) -> list[Span]:
    """Return where `answer` stands as whole words: as it is spelled, if it does so anywhere."""
    forms = [unicodedata.normalize(form, answer) for form in ("NFC", "NFD")]
    for find in (exact_spans, _retyped_spans):
        for spelling in dict.fromkeys([answer, *forms]):
            spans = find(spelling, context)
            if whole := [s for s in spans if all(is_word_boundary(context, at) for at in s)]:
                return whole
    return []


def exact_spans(answer: str, context: str) -> list[Span]:
    spans, start = [], -1
    while (start := context.find(answer, start + 1)) >= 0:
        spans.append((start, start + len(answer)))
    return spans


def loose_spans(answer: str, context: str) -> list[Span]:
    """Return where `answer` stands in any case, and with any white space."""
    pattern = r"\s+".join(map(re.escape, answer.split()))
    return [match.span() for match in re.finditer(pattern, context, re.IGNORECASE)]


def _retyped_spans(answer: str, context: str) -> list[Span]:
    return loose_spans(answer.translate(AS_TYPED), context.translate(AS_TYPED))


def answers_in(value: object, context: str, what: str) -> Iterator[str]:
    """Yield the alternatives in a row's answers column. `what` names it in messages."""
    if isinstance(value, str) and value.strip() not in context:
        # Outside CSV a list can be stored as one, so there [0, 1] in a string is text.
        may_be_a_list = isinstance(value, Cell) or re.search("['\"]", value)
        value = spelled_out(value, what) if may_be_a_list else value
    return _texts_in(value, context, what)


def spelled_out(cell: str, what: str) -> object:
    """A CSV file holds a list as JSON, or as Python prints it. Anything else is one answer."""
    if not (text := cell.strip()).startswith(("[", "{")):
        return cell
    # NumPy prints no commas, and Python would read ['a' 'b'] as one answer.
    if re.search(r"\barray\(\[|^\[(['\"]).*['\"]\s+['\"]", text, re.DOTALL) and not re.search(
        r"^\[.*['\"], ['\"]", text
    ):
        raise UserError(
            f"{what} holds a NumPy array as text.", "Save the answers as JSON, or use parquet."
        )
    for parse in (DECODER.decode, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(value := parse(text), list | dict):
                return value
    return text


def _texts_in(value: object, context: str, what: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item, context, what)
    elif isinstance(value, dict) and (fields := [f for f in ANSWER_FIELDS if f in value]):
        yield from _texts_in([value[field] for field in fields], context, what)
    elif isinstance(value, bool):
        yield "yes" if value else "no"
    elif isinstance(value, Cell) and value.strip().lower() in TRUTHS and value not in context:
        yield TRUTHS[value.strip().lower()]
    elif isinstance(value, str | int):
        yield str(value)
    elif isinstance(value, float):
        if isfinite(value):  # pandas writes NaN where there is no answer, and 7.0 for 7
            typed = getattr(value, "spelling", str(value))
            yield typed if occurrences(typed, context) else typed.removesuffix(".0")
    elif value is not None:
        raise UserError(
            f"{what} holds {type(value).__name__}, not answers.",
            'Give a text, a number, true or false, a list of those, or {"text": [...]}.',
        )
