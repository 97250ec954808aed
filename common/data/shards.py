"""A corpus as a list of shards: the units in which it is fetched, tokenized and cached."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common.data import listing, plain_listing
from common.data.documents import NAME_THE_COLUMN, read_documents, read_text
from common.data.rules import RULES, DataRules
from common.data.splits import one_split, other_splits
from common.data.text import ending_of
from common.errors import UserError

# Small files are cached together, up to this size.
SHARD_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Shard:
    name: str
    identity: object  # JSON that changes whenever the documents may have
    documents: Callable[[], Iterator[str]]
    size: int = 0  # the bytes of its files, if they are local


def find_files(
    key: str,
    location: str,
    column: str | None = "text",
    rules: DataRules = RULES,
    held_out: bool = False,
) -> list[Path]:
    """Return the corpus files of a file, folder or glob. See `listing.find_files`.

    Args:
        held_out: of a folder with splits, take the validation or test split, not the train split.
    """
    if not rules.careful_listing:
        return plain_listing.every_match(location)
    files, path = listing.find_files(key, location, column), Path(location).expanduser()
    if rules.one_split:
        return one_split(path, files, held_out) if path.is_dir() else files
    if path.is_dir() and other_splits(path, files, held_out=False):
        print(f"As when this run began, every split of {path} is read.", file=sys.stderr)
    return plain_listing.without_headless_csv(files, column)


def local_shards(
    files: list[Path], column: str, size: int = SHARD_BYTES, rules: DataRules = RULES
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
            [column, *(_identity(file, status, rules) for file, status in group)],
            partial(documents_in, [file for file, _ in group], column, rules),
            size=sum(status.st_size for _, status in group),
        )
        for group in groups
    ]


def documents_in(
    files: list[Path], column: str, rules: DataRules = RULES, fix: str = NAME_THE_COLUMN
) -> Iterator[str]:
    for file in files:
        if rules.careful_listing or not plain_listing.is_other_table(file):
            yield from read_documents(file, column, fix)
        elif (text := "".join(read_text(file))).strip():
            yield text


def _identity(file: Path, status: os.stat_result, rules: DataRules) -> list[object]:
    # The change time catches an edit that restores the size and the modification time.
    identity: list[object] = [
        str(file.resolve()),
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    ]
    if rules.careful_listing and plain_listing.is_other_table(file):
        identity.append(ending_of(file))  # a cache may hold the same file as raw text
    return identity
