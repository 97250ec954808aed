"""A corpus as a list of shards: the units in which it is fetched, tokenized and cached."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from common.data import listing, version1, version2
from common.data.documents import NAME_THE_COLUMN, kind_of, read_documents, read_text
from common.data.splits import one_split
from common.data.text import ending_of
from common.errors import UserError

# How files become documents and are split. A run records it, and keeps it when it resumes.
DATA_VERSION = 3
# Small files are cached together, up to this size.
SHARD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Shard:
    name: str
    identity: Any  # JSON that changes whenever the documents may have
    documents: Callable[[], Iterator[str]]


def find_files(
    key: str,
    location: str,
    column: str | None = "text",
    version: int = DATA_VERSION,
    held_out: bool = False,
) -> list[Path]:
    """Return the corpus files of a file, folder or glob. See `listing.find_files`.

    Args:
        held_out: of a folder with splits, take the validation or test split, not the train split.
    """
    if version == 1:
        return version1.find_files(location)
    if version == 2:
        return version2.find_files(key, location, column)
    files, path = listing.find_files(key, location, column), Path(location).expanduser()
    return one_split(path, files, held_out) if path.is_dir() else files


def local_shards(
    files: list[Path], column: str, size: int = SHARD_BYTES, version: int = DATA_VERSION
) -> list[Shard]:
    """Group `files` into shards of about `size` bytes."""
    groups: list[list[tuple[Path, os.stat_result]]] = []
    filled = size
    for file in files:
        try:
            status = file.stat()
        except OSError as error:
            raise UserError(
                f"{file} cannot be read: {error.strerror}.", "Fix it, or remove it from the corpus."
            ) from None
        if filled >= size:
            groups.append([])
            filled = 0
        groups[-1].append((file, status))
        filled += status.st_size
    return [
        Shard(
            group[0][0].name + (f" and {len(group) - 1} more" if len(group) > 1 else ""),
            [column, *(_identity(file, status, version) for file, status in group)],
            partial(documents_in, [file for file, _ in group], column, version),
        )
        for group in groups
    ]


def documents_in(
    files: list[Path], column: str, version: int = DATA_VERSION, fix: str = NAME_THE_COLUMN
) -> Iterator[str]:
    for file in files:
        if version > 1 or not _is_raw_in_version_1(file):
            yield from read_documents(file, column, fix)
        elif (text := "".join(read_text(file))).strip():
            yield text


def _identity(file: Path, status: os.stat_result, version: int) -> list[Any]:
    # The change time catches an edit that restores the size and the modification time.
    identity = [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    # A cache may hold the same file as raw text.
    return [*identity, ending_of(file)] if version > 1 and _is_raw_in_version_1(file) else identity


def _is_raw_in_version_1(file: Path) -> bool:
    return kind_of(file) is not None and ending_of(file) not in version1.ENDINGS
