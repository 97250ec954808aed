"""The rows of a table or JSON file, each with its location for error messages."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from common.config.values import Values
from common.data.text import ending_of, read_lines, reading
from common.errors import UserError

Rows = Iterator[tuple[str, Values]]

SEPARATORS = {".csv": ",", ".tsv": "\t"}
OTHER_SEPARATORS = ",;\t|"
MOST_TITLE_LINES = 20
LONGEST_HEADER = 2**12  # characters, of which the dialect is sniffed
# In characters. It bounds the memory that an unclosed quote takes.
LONGEST_CSV_FIELD = 2**26
CSV_FORM = (
    'Quote any field that has a separator, a line break or a ", and double each " inside it. '
    "Or use parquet."
)
FENCE = "```"
REMOVE_FENCE = f"Remove the {FENCE} lines of the Markdown code block."
# Joining files with `cat` leaves byte-order marks in the middle.
BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


class Cell(str):
    """A field of a CSV file, which has no types, and so may spell out a list."""

    __slots__ = ()


class Typed(float):
    """A JSON number that remembers its spelling, as 2.10 is another answer than 2.1."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


DECODER = json.JSONDecoder(parse_float=Typed, strict=False)


class Wanted(NamedTuple):
    """The column that a reader is after.

    Args:
        names: what it may be called. A CSV file's header is the line that has one of them.
        alone: whether the other columns can be left unread.
    """

    names: Sequence[str] = ()
    alone: bool = False

    def among(self, columns: Sequence[str]) -> list[str]:
        return [column for name in self.names for column in matching_columns(columns, name)]

    def to_read(self, columns: list[str]) -> list[str]:
        # Without the column, all are read, so that the message can say what a row does hold.
        return (self.alone and self.among(columns)) or columns


def matching_columns(names: Iterable[str], wanted: str) -> list[str]:
    """Return the name itself, or else those that differ from it only in case and spaces."""
    matches = [name for name in names if name == wanted or name.strip().lower() == wanted.lower()]
    return [wanted] if wanted in matches else matches


def parquet_rows(path: Path, wanted: Wanted) -> Rows:
    # `datasets` reads ahead by whole row groups, and so takes more memory for a larger file.
    with (
        reading(path),
        path.open("rb") as file,
        pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table,
    ):
        columns = wanted.to_read(table.schema_arrow.names)
        yield from _rows(path, table.iter_batches(64, columns=columns, use_threads=False), wanted)


def arrow_rows(path: Path, wanted: Wanted) -> Rows:
    fix = "Save it as an Arrow stream, as `datasets` does, or as parquet. Feather is not read."
    with reading(path, fix), path.open("rb") as file:
        yield from _rows(path, pa.ipc.open_stream(file), wanted)


def csv_rows(path: Path, wanted: Wanted) -> Rows:
    """Every field is text, also "007" and "NA". All columns are read."""
    records = _csv_records(path, wanted)
    _, names = next(records, ("", []))
    _require_distinct(path, names, wanted.to_read(names))
    for where, fields in records:
        if len(fields) != len(names):
            cause = f"{where} has {len(fields)} fields, and the header {len(names)}."
            raise UserError(cause, REMOVE_FENCE if fields[0].startswith(FENCE) else CSV_FORM)
        yield where, dict(zip(names, map(Cell, fields), strict=True))


def header_advice(row: Values) -> str:
    """Return what else a missing column may mean, if the row is from a CSV file."""
    advice = " If those are not its column names, put the header in the first row."
    return advice if any(isinstance(value, Cell) for value in row.values()) else ""


def has_column(path: Path, column: str) -> bool:
    wanted = Wanted([column])
    return bool(wanted.among(next(_csv_records(path, wanted), ("", []))[1]))


def _csv_records(path: Path, wanted: Wanted) -> Iterator[tuple[str, list[str]]]:
    """Yield the header, and the records after it that are not blank.

    pyarrow's reader has no strict mode: it drops a stray quote, and takes all the rows after an
    unclosed one for a single text.
    """
    csv.field_size_limit(LONGEST_CSV_FIELD)
    lines = read_lines(path)
    head = list(islice(lines, MOST_TITLE_LINES + 1))
    starts = [line[:LONGEST_HEADER] for line in head]
    above, dialect = _find_header(starts, wanted, SEPARATORS[ending_of(path)])
    reader, line = csv.reader(chain(head[above:], lines), **dialect, strict=True), above + 1
    try:
        for fields in reader:
            if any(map(str.strip, fields)):
                yield f"{path}, line {line}", fields
            line = above + reader.line_num + 1
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise UserError(f"{path}, line {line} cannot be read: {cause}.", CSV_FORM) from None


def _find_header(lines: list[str], wanted: Wanted, usual: str) -> tuple[int, Values]:
    """Return how many lines are above the header, and its dialect. By default, it is the first."""
    for above, line in enumerate(lines):
        if not any(name.lower() in line.lower() for name in wanted.names):
            continue
        dialect = _dialect(line, usual)
        *titles, header = (next(csv.reader([each], **dialect)) for each in lines[: above + 1])
        # A line with as many values as this one is a header itself, and this one is its row.
        is_first = all(_filled(title) < max(2, _filled(header)) for title in titles)
        if wanted.among(header) and is_first:
            return above, dialect
    return 0, _dialect(next(filter(str.strip, lines), ""), usual)


def _dialect(header: str, usual: str) -> Values:
    """Only the header is sniffed, as the punctuation of prose would mislead."""
    try:
        sniffed = csv.Sniffer().sniff(header, usual if usual in header else OTHER_SEPARATORS)
    except csv.Error:  # a single column
        return {"delimiter": usual}
    return {"delimiter": sniffed.delimiter, "skipinitialspace": sniffed.skipinitialspace}


def _filled(fields: list[str]) -> int:
    return sum(bool(field.strip()) for field in fields)


def _require_distinct(path: Path, names: list[str], chosen: list[str]) -> None:
    if twice := [name for name in chosen if name.strip() and names.count(name) > 1]:
        raise UserError(f"{path} has two columns named `{twice[0]}`.", "Rename one.")


def _rows(path: Path, batches: Iterable[pa.RecordBatch], wanted: Wanted) -> Rows:
    number = 0
    for batch in batches:
        batch.validate()
        names = batch.schema.names
        chosen = wanted.to_read(names)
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


def json_rows(path: Path, wanted: Wanted) -> Rows:
    """Each value is a row or an array of rows. All columns are read."""
    for line, value in _json_values(path):
        for number, row in enumerate(value if isinstance(value, list) else [value], 1):
            where = f"{path}, line {line}" + (f", item {number}" if isinstance(value, list) else "")
            if not isinstance(row, dict):
                raise UserError(
                    f"{where} is not a JSON object.", 'Write each row as in {"text": "..."}.'
                )
            yield where, row


def _json_values(path: Path) -> Iterator[tuple[int, object]]:
    """Yield one value after another, each after its first line, however they are indented.

    pyarrow's reader takes no arrays, and like that of `datasets` it infers one type per column:
    a text that looks like a date becomes one.
    """
    lines, line = read_lines(path), 1
    for text in lines:
        start = 0
        while (after := BETWEEN_VALUES.match(text, start)) and after.end() < len(text):
            line, start = line + after[0].count("\n"), after.end()
            try:
                value, end = DECODER.raw_decode(text, start)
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
    fix = REMOVE_FENCE if error.doc.startswith(FENCE, start) else fix
    below = error.doc.count("\n", start, min(error.pos, len(error.doc) - 1))
    place = f" (found on line {line + below})" if below else ""
    return UserError(f"{path}, line {line} is not JSON: {error.msg}{place}.", fix)
