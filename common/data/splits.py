"""A folder that holds a dataset's splits, of which only one is read."""

import re
import sys
from collections import defaultdict
from pathlib import Path

from common.base.files import read_json

HELD_OUT = ("validation", "valid", "val", "dev", "test")  # in the order of preference
SPLIT = re.compile(rf"(?<![a-z0-9])({'|'.join(('train', *HELD_OUT))})(?![a-z])")
SHARD_NUMBER = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?")


def one_split(folder: Path, files: list[Path], held_out: bool) -> list[Path]:
    """Return the `files` below `folder` without those of other splits, and say which those are."""
    if not (others := other_splits(folder, files, held_out)):
        return files
    which = min(others) if len(others) == 1 else f"{min(others)} and {len(others) - 1} more"
    print(f"Not read, as another split: {which}", file=sys.stderr)
    return [file for file in files if others.isdisjoint(_entries(folder, file))]


def other_splits(folder: Path, files: list[Path], held_out: bool) -> set[Path]:
    """Return the files and folders of the splits that are not wanted.

    The splits are those of a saved `DatasetDict`, or else neighbours whose names differ only in
    the split's name, as `wiki.train.txt` and `wiki.test.txt`, or `train/` and `test/`.
    """
    entries = {entry for file in files for entry in _entries(folder, file)}
    others: set[Path] = set()
    for splits in _datasets(entries):
        preferred = (*HELD_OUT, "train") if held_out else ("train",)
        wanted = [name for name in preferred if name in splits][:1]
        # A `DatasetDict` may also be divided by something else, such as language.
        wanted = wanted or [name for name in splits if not SPLIT.search(name)] or list(splits)
        others.update(entry for name in splits.keys() - set(wanted) for entry in splits[name])
    return others


def _entries(folder: Path, file: Path) -> tuple[Path, ...]:
    return (file, *file.parents)[: len(file.parts) - len(folder.parts)]


def _datasets(entries: set[Path]) -> list[dict[str, list[Path]]]:
    """Return each dataset's files or folders, by split."""
    saved = {
        parent: read_json(listed).get("splits", ())
        for parent in {entry.parent for entry in entries}
        if (listed := parent / "dataset_dict.json").is_file()
    }
    named: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        name = SHARD_NUMBER.sub("", entry.name.lower())
        if entry.name in saved.get(entry.parent, ()):
            named[entry.parent][entry.name].append(entry)
        elif split := SPLIT.search(name):
            named[entry.with_name(SPLIT.sub("*", name, 1))][split[1]].append(entry)
    return [splits for where, splits in named.items() if where in saved or "train" in splits]
