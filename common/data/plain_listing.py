"""Simpler ways to list a corpus's files, which `DataRules` can select."""

import csv
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from common.data.documents import kind_of
from common.data.rows import SEPARATORS, matching_columns
from common.data.text import ending_of, read_lines

TABLES = (".parquet", ".jsonl", ".ndjson", ".json")
ENDINGS = (*TABLES, ".txt", ".text", ".md")


def every_match(location: str) -> list[Path]:
    """Return each match of a glob, and a folder's files of `ENDINGS`, once for each link."""
    path = Path(location).expanduser()
    pattern = glob.escape(str(path)) if os.path.lexists(path) else str(path)
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    files = {file for match in matches for file in (_below(match) if match.is_dir() else [match])}
    return sorted(files, key=lambda file: file.parts)


def is_other_table(file: Path) -> bool:
    return kind_of(file) is not None and ending_of(file) not in ENDINGS


def without_headless_csv(files: list[Path], column: str | None) -> list[Path]:
    """Among other files, drop a CSV file unless its first row names the text column."""
    if column is None or all(kind_of(file) == "csv" for file in files):
        return files
    return [f for f in files if kind_of(f) != "csv" or matching_columns(_first_row(f), column)]


def _first_row(file: Path) -> list[str]:
    rows = csv.reader(read_lines(file), delimiter=SEPARATORS[ending_of(file)])
    return next((row for row in rows if any(map(str.strip, row))), [])


def _below(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and not here.is_relative_to((here / name).resolve())
        ]
        files = [Path(parent, name) for name in names if not name.startswith(".")]
        has_tables = any(ending_of(file) in TABLES for file in files) or folders
        for file in files:
            is_card = has_tables and file.stem.upper() in ("README", "LICENSE")
            if ending_of(file) in ENDINGS and not is_card:
                yield file
