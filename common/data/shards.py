"""A corpus as a list of shards: the units in which it is fetched, tokenized and cached."""

import glob
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from common.data.documents import KINDS, kind_of, read_documents
from common.errors import UserError

# Small files are cached together, up to this size.
SHARD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Shard:
    name: str
    identity: Any  # JSON that changes whenever the documents may have
    documents: Callable[[], Iterator[str]]


def find_files(key: str, location: str) -> list[Path]:
    """Return the corpus files of a file, folder or glob, in an order that is the same anywhere."""
    path = Path(location).expanduser()
    pattern = glob.escape(str(path)) if os.path.lexists(path) else str(path)
    if not location.strip():
        raise UserError(f"{key} is empty.", "Give a file, a folder or a glob.")
    matches = list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
    if not matches:
        raise UserError(f"{key}={location} does not exist.", "Give a file, a folder or a glob.")
    files = {file for match in matches for file in (_below(match) if match.is_dir() else [match])}
    if not files:
        raise UserError(
            f"{key}={location} holds no corpus files.",
            f"In a folder, these endings are read, compressed or not: {', '.join(KINDS)}.",
        )
    return sorted(files, key=lambda file: file.parts)


def _below(folder: Path) -> Iterator[Path]:
    skipped = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        # Hidden entries belong to tools, such as macOS's ._ twins; a link to above would loop.
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX"))
            and not here.is_relative_to((here / name).resolve())
        ]
        files = [Path(parent, name) for name in names if not name.startswith(".")]
        # A card or licence beside data files describes them.
        has_tables = any(kind_of(file) in ("parquet", "jsonl") for file in files) or folders
        for file in files:
            if has_tables and file.stem.upper() in ("README", "LICENSE"):
                continue
            if kind_of(file):
                yield file
            else:
                skipped.append(file)
    if skipped:
        print(
            f"Not read, for their endings: {len(skipped)} files, such as {skipped[0]}",
            file=sys.stderr,
        )


def local_shards(files: list[Path], column: str, size: int = SHARD_BYTES) -> list[Shard]:
    """Group `files` into shards of about `size` bytes."""
    groups: list[list[tuple[Path, os.stat_result]]] = []
    filled = size
    for file in files:
        try:
            status = file.stat()
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}.", "Take it out.") from None
        if filled >= size:
            groups.append([])
            filled = 0
        groups[-1].append((file, status))
        filled += status.st_size
    return [
        Shard(
            group[0][0].name + (f" and {len(group) - 1} more" if len(group) > 1 else ""),
            # The change time catches an edit that restores the size and the modification time.
            [
                column,
                *([str(f.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns] for f, s in group),
            ],
            partial(_documents, [file for file, _ in group], column),
        )
        for group in groups
    ]


def _documents(files: list[Path], column: str) -> Iterator[str]:
    for file in files:
        yield from read_documents(file, column)
