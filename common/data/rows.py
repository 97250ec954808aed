"""The rows of a table or a JSON file, each after the words that locate it for a message."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from csv import reader as csv_reader
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq

from common.data.text import OPENERS, ending_of, read_lines, reading
from common.errors import UserError

Rows = Iterator[tuple[str, dict[str, Any]]]
# Given a table's column names, returns those to read.
Choice = Callable[[list[str]], list[str]]

SEPARATORS = {".csv": ",", ".tsv": "\t"}
CSV_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
# pyarrow wants each row within one block, and reads up to 32 blocks ahead.
LONGEST_CSV_ROW = 16 * 2**20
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
    """Every field is text, also "007" and "NA"."""
    separator, packing = SEPARATORS[ending_of(path)], path.suffix.lower()
    if packing in OPENERS and packing not in CSV_CODECS:
        raise UserError(f"{path} is a table in {packing}, which is not read.", "Use .gz or .zst.")
    fix = (
        f"Save it as UTF-8, with the column names first, {separator!r} between fields, and rows "
        f"of under {LONGEST_CSV_ROW // 2**20} MiB. Or save it as parquet."
    )
    options = csv.ReadOptions(use_threads=False, block_size=LONGEST_CSV_ROW)
    dialect = csv.ParseOptions(delimiter=separator, newlines_in_values=True)
    # As bytes, so that only the chosen columns need be UTF-8, and an error names its row.
    as_bytes = csv.ConvertOptions(default_column_type=pa.binary())
    with reading(path, fix):
        # pyarrow reads ahead in a thread, which aborts an exiting process if the file is Python's.
        file = pa.input_stream(path, CSV_CODECS.get(packing))
        batches = csv.open_csv(file, options, dialect, as_bytes)
        for where, row in _rows(path, batches, choose, _csv_text):
            if spaced := [name for name in row if name.startswith(" ")]:
                # The spaces would become text, and so would the quotes that follow them.
                raise UserError(
                    f"{path} has a space before the column name `{spaced[0].strip()}`.",
                    "Save it with no spaces after the separators.",
                )
            yield where, row


def csv_columns(path: Path) -> list[str]:
    """Return the column names, for which only the first line is parsed."""
    header = next((line for line in read_lines(path, 2**16) if line.strip()), "")
    return next(csv_reader([header], delimiter=SEPARATORS[ending_of(path)]))


def _csv_text(field: pa.Scalar) -> str:
    return field.as_py().decode().replace("\r\n", "\n").replace("\r", "\n")


def _rows(
    path: Path,
    batches: Iterable[pa.RecordBatch],
    choose: Choice,
    convert: Callable[[pa.Scalar], Any] = lambda field: field.as_py(),
) -> Rows:
    number = 0
    for batch in batches:
        batch.validate()
        names = batch.schema.names
        chosen = choose(names)
        columns = [(name, batch[index]) for index, name in enumerate(names) if name in chosen]
        if twice := [name for name in chosen if name.strip() and names.count(name) > 1]:
            raise UserError(f"{path} has two columns named `{twice[0]}`.", "Rename one.")
        for index in range(len(batch)):
            number += 1
            where = f"{path}, row {number}"
            try:
                row = {name: convert(column[index]) for name, column in columns}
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
                # A value that goes on gets as many lines again, which keeps the work linear.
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
