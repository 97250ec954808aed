"""The file listing of data version 1, so that its runs resume and are scored on the same tokens.

It reads a file once for each link to it, and takes every match of a glob. It knows fewer file
extensions. Other files are skipped in a folder, and are one raw-text document if named directly.
"""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from common.data.text import ending_of

TABLES = (".parquet", ".jsonl", ".ndjson", ".json")
ENDINGS = (*TABLES, ".txt", ".text", ".md")


def find_files(location: str) -> list[Path]:
    path = Path(location).expanduser()
    pattern = glob.escape(str(path)) if os.path.lexists(path) else str(path)
    matches = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207
    files = {file for match in matches for file in (_below(match) if match.is_dir() else [match])}
    return sorted(files, key=lambda file: file.parts)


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
