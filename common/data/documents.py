"""The documents of one file: parquet, JSON Lines or text, as people save them."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.errors import UserError, first_line

KINDS = {
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    # The zstandard package reads a cut-off file to its end without a word.
    **dict.fromkeys((".zst", ".zstd"), lambda path, _: pa.input_stream(str(path), "zstd")),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# UTF-32 comes first: its little-endian mark begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)


def kind_of(path: Path) -> str | None:
    """Return "parquet", "jsonl" or "text" by the file's ending, or None for any other."""
    path = Path(path.name.lower())
    return KINDS.get(Path(path.stem).suffix if path.suffix in OPENERS else path.suffix)


def read_documents(path: Path, column: str = "text") -> Iterator[str]:
    """Yield the documents that are not blank. A text file, or one of no known kind, is one."""
    texts: Iterable[str | None]
    with _reading(path):
        match kind_of(path):
            case "parquet":
                texts = _parquet(path, column)
            case "jsonl":
                texts = _json_lines(path, column)
            case _:
                texts = ["".join(_lines(path))]
        yield from (text for text in texts if text and not text.isspace())


def read_text(path: Path) -> Iterator[str]:
    """Yield a text file in pieces of bounded size, however long its lines."""
    with _reading(path):
        yield from _lines(path, longest=2**16)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise UserError(
            f"{path} cannot be read: {first_line(error)}.", "Check the path, or replace the file."
        ) from None


def _parquet(path: Path, column: str) -> Iterator[str | None]:
    # `datasets` reads ahead by whole row groups, and so takes more memory for a larger file.
    with (
        path.open("rb") as file,
        pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table,
    ):
        column = _find_column(table.schema_arrow.names, column, str(path))
        batches = table.iter_batches(64, columns=[column], use_threads=False)
        for number, value in enumerate((v for b in batches for v in b[0].to_pylist()), 1):
            yield _require_text(value, column, f"{path}, row {number}")


def read_objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the objects of a JSON Lines file, each after the words that locate it."""
    with _reading(path):
        for number, line in enumerate(_lines(path), 1):
            # Joining files with `cat` leaves byte-order marks in the middle.
            if not (line := line.lstrip("\ufeff").strip()):
                continue
            where, fix = f"{path}, line {number}", "Write one JSON object per line."
            try:
                row = json.loads(line, strict=False)
            except ValueError as error:
                cause = getattr(error, "msg", error)
                raise UserError(f"{where} is not JSON: {cause}.", fix) from None
            if not isinstance(row, dict):
                raise UserError(f"{where} is not a JSON object.", fix)
            yield where, row


def _json_lines(path: Path, column: str) -> Iterator[str | None]:
    for where, row in read_objects(path):
        text = _require_text(row[_find_column(list(row), column, where)], column, where)
        yield text and whole_characters(text)


def whole_characters(text: str) -> str:
    """A JSON escape such as \\ud83d may stand for half of a character, which no tokenizer takes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _lines(path: Path, longest: int = -1) -> Iterator[str]:
    opener = OPENERS.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        head = file.read(4)
    encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), "utf-8-sig")
    fix = "Give a text file, saved as UTF-8."
    # Undecodable bytes are kept as surrogates, so that the error can name their line.
    with io.TextIOWrapper(opener(path, "rb"), encoding, errors="surrogateescape") as file:
        try:
            number = 1
            while line := file.readline(longest):
                if "\0" in line or not _is_unicode(line):
                    raise UserError(f"{path}, line {number} is not UTF-8 text.", fix)
                yield line
                number += line.endswith("\n")
        except UnicodeError as error:
            raise UserError(f"{path} is not text: {first_line(error)}.", fix) from None


def _is_unicode(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True


def _find_column(names: list[str], wanted: str, where: str) -> str:
    if wanted in names:
        return wanted
    matches = [name for name in names if name.strip().lower() == wanted.lower()]
    if len(matches) != 1:
        raise UserError(
            f"{where} has no single column `{wanted}`; it has {', '.join(names) or 'none'}.",
            "Name the one that holds the text with data.column=.",
        )
    return matches[0]


def _require_text(value: object, column: str, where: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise UserError(
        f"{where}: `{column}` holds {type(value).__name__}, not text.",
        "Correct it, or name another column with data.column=.",
    )
