"""Text files as people save them: compressed or not, in UTF-8 or with a byte-order mark."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from common.errors import UserError, first_line

OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    # The zstandard package would silently accept a truncated file.
    **dict.fromkeys(
        (".zst", ".zstd"), lambda path, _: io.BufferedReader(pa.input_stream(str(path), "zstd"))
    ),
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
SAVE_AS_TEXT = "Give a text file, saved as UTF-8."
DAMAGE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException)


def ending_of(path: Path) -> str:
    """Return a file's extension in lower case, ignoring a compression suffix."""
    path = Path(path.name.lower())
    return Path(path.stem).suffix if path.suffix in OPENERS else path.suffix


@contextmanager
def reading(path: Path, fix: str = "Check the path, or replace the file.") -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}.", fix) from None


def read_lines(path: Path, longest: int = -1, fix: str = SAVE_AS_TEXT) -> Iterator[str]:
    """Yield a file's lines, in pieces of at most `longest` characters."""
    with reading(path), OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        head = file.peek(4)  # the file is opened once, so a pipe loses nothing
        encoding = next(
            (name for mark, name in MARKS.items() if head.startswith(mark)), "utf-8-sig"
        )
        # Undecodable bytes are kept as surrogates, so that the error can name their line.
        text, number = io.TextIOWrapper(file, encoding, errors="surrogateescape"), 1
        try:
            while line := text.readline(longest):
                if "\0" in line or not _is_unicode(line):
                    why = ": it has a NUL character" if _is_unicode(line) else ""
                    raise UserError(f"{path}, line {number} is not UTF-8 text{why}.", fix)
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
