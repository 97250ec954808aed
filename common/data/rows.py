"""The rows of a table or JSON file, each with its location for error messages."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.data.text import ending_of, read_lines, reading
from common.errors import UserError

Rows = Iterator[tuple[str, dict[str, Any]]]
# Given a table's column names, returns those to read.
Choice = Callable[[list[str]], list[str]]

SEPARATORS = {".csv": ",", ".tsv": "\t"}
# In characters. It bounds the memory that an unclosed quote takes.
LONGEST_CSV_FIELD = 2**26
# Joining files with `cat` leaves byte-order marks in the middle.
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def parquet_rows(path: Path, choose: Choice = list) -> Rows:
    # `datasets` reads ahead by whole row groups, and so takes more memory for a larger file.
    with (
        reading(path),
        path.open("rb") as file,
        pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table,
    ):
        columns = choose(table.schema_arrow.names)
        yield from _rows(path, table.iter_batches(64, columns=columns, use_threads=False), choose)


def arrow_rows(path: Path, choose: Choice = list) -> Rows:
    fix = "Save it as an Arrow stream, as `datasets` does, or as parquet. Feather is not read."
    with reading(path, fix), path.open("rb") as file:
        yield from _rows(path, pa.ipc.open_stream(file), choose)


def csv_rows(path: Path, choose: Choice = list) -> Rows:
    """Every field is text, also "007" and "NA". All columns are read, whatever is chosen."""
    records = _csv_records(path)
    _, names = next(records, ("", []))
    _require_distinct(path, names, choose(names))
    if spaced := [name for name in choose(names) if name.startswith(" ") and name.strip()]:
        # The spaces would become text, and so would the quotes that follow them.
        raise UserError(
            f"{path} has a space before the column name `{spaced[0].strip()}`.",
            "Save it with no spaces after the separators.",
        )
    for where, fields in records:
        if len(fields) != len(names):
            cause = f"{where} has {len(fields)} fields, and the first row {len(names)}."
            raise UserError(cause, _csv_form(path))
        yield where, dict(zip(names, fields, strict=True))


def csv_columns(path: Path) -> list[str]:
    return next(_csv_records(path), ("", []))[1]


def _csv_records(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the records that are not blank.

    pyarrow's reader has no strict mode: it drops a stray quote, and takes all the rows after an
    unclosed one for a single text.
    """
    csv.field_size_limit(LONGEST_CSV_FIELD)
    reader = csv.reader(read_lines(path), delimiter=SEPARATORS[ending_of(path)], strict=True)
    line = 1
    try:
        for fields in reader:
            if any(map(str.strip, fields)):
                yield f"{path}, line {line}", fields
            line = reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise UserError(f"{path}, line {line} cannot be read: {cause}.", _csv_form(path)) from None


def _csv_form(path: Path) -> str:
    return (
        f"Put the column names first, and {SEPARATORS[ending_of(path)]!r} between fields. Quote "
        'any field that has a separator, a line break or a ", and double each " inside it. '
        "Or use parquet."
    )


def _require_distinct(path: Path, names: list[str], chosen: list[str]) -> None:
    if twice := [name for name in chosen if name.strip() and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named `{twice[0]}`.", "Rename one.")


def _rows(path: Path, batches: Iterable[pa.RecordBatch], choose: Choice) -> Rows:
    number = 0
    for batch in batches:
        batch.validate()
        names = batch.schema.names
        chosen = choose(names)
        columns = [(name, batch[index]) for index, name in enumerate(names) if name in chosen]
        _require_distinct(path, names, chosen)
        for index in range(len(batch)):
            number += 1
            where = f"{path}, row {number}"
            try:
                row = {name: column[index].as_py() for name, column in columns}
            except UnicodeError:
                raise UserError(f"{where} is not UTF-8 text.", "Save it as UTF-8.") from None
            yield where, row


def json_rows(path: Path, choose: Choice = list) -> Rows:
    """Each value is a row or an array of rows. All columns are read, whatever is chosen."""
    for line, value in _json_values(path):
        is_array = isinstance(value, list)
        for number, row in enumerate(value if is_array else [value], 1):
            where = f"{path}, line {line}" + (f", item {number}" if is_array else "")
            if not isinstance(row, dict):
                raise UserError(
                    f"{where} is not a JSON object.", 'Write each row as in {"text": "..."}.'
                )
            yield where, row


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield one value after another, each after its first line, however they are indented.

    pyarrow's reader takes no arrays, and like that of `datasets` it infers one type per column:
    a text that looks like a date becomes one.
    """
    lines, decoder, line = read_lines(path), json.JSONDecoder(strict=False), 1
    for text in lines:
        start = 0
        while (after := BETWEEN_VALUES.match(text, start)) and after.end() < len(text):
            line, start = line + after[0].count("\n"), after.end()
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                # For an unfinished value, double the lines read, which keeps the work linear.
                is_open = getattr(error, "pos", None) == len(text)
                if is_open and (more := "".join(islice(lines, text.count("\n", start)))):
                    text, start = text[start:] + more, 0
                    continue
                raise _not_json(path, line, start, error) from None
            yield line, value
            line, start = line + text.count("\n", start, end), end
        line += text.count("\n", start)


def _not_json(path: Path, line: int, start: int, error: Exception) -> UserError:
    fix = "Write one JSON object per line, or one array of objects."
    if isinstance(error, RecursionError):
        return UserError(f"{path}, line {line} is nested too deeply.", "Flatten or remove it.")
    if not isinstance(error, json.JSONDecodeError):
        return UserError(f"{path}, line {line} is not JSON: {error}.", fix)
    below = error.doc.count("\n", start, min(error.pos, len(error.doc) - 1))
    place = f" (found on line {line + below})" if below else ""
    return UserError(f"{path}, line {line} is not JSON: {error.msg}{place}.", fix)
