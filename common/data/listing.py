"""Which files a path, a folder or a glob stands for."""

import glob
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from common.base.files import read_json
from common.data.documents import KINDS, READERS, kind_of
from common.data.rows import has_column
from common.errors import UserError

# Hidden entries, such as macOS's ._ files, are not data.
HIDDEN = (".", "__MACOSX")
CARDS = ("README", "LICENSE")
DATASETS_OWN = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")


def find_files(key: str, location: str, column: str | None = "text") -> list[Path]:
    """Return the corpus files of a file, folder or glob, in an order that is the same anywhere.

    Args:
        column: a CSV file without this column is skipped as metadata if other file types exist.
    """
    path, fix = Path(location).expanduser(), "Give a file, a folder or a glob."
    if not location.strip():
        raise UserError(f"{key} is empty.", fix)
    exists = os.path.lexists(path)
    if not (matches := [path] if exists else list(_matches(path))):
        raise UserError(f"{key}={location} does not exist.", fix)
    matched = [match for match in matches if not match.is_dir()]
    below = [file for folder in _folders(set(matches) - set(matched)) for file in _files_in(folder)]
    if exists or not _has_wildcard(path):
        files = [*map(_by_its_ending, matched), *_corpus_among(below, column)]
    else:
        # A glob such as *.py is how files with other extensions are selected.
        files = _corpus_among(matched + below, column, otherwise=matched)
    if not files:
        raise UserError(
            f"{key}={location} holds no corpus files.",
            f"In a folder, these extensions are read: {', '.join(KINDS)}.",
        )
    for file in files:
        if file.exists() and not file.is_file():
            raise UserError(
                f"{key}: {file} is a pipe or a device, which cannot be read again to resume.",
                "Save the text to a file, and give that.",
            )
    return sorted(_once(files), key=lambda file: file.parts)


def _has_wildcard(pattern: Path) -> bool:
    return any(mark in pattern.name for mark in "*?[")


def _by_its_ending(file: Path) -> Path:
    """Resolve a link with no extension, such as /dev/stdin after `< a.jsonl`, to its target."""
    target = Path(os.path.realpath(file))
    return target if kind_of(target) and not kind_of(file) else file


def _matches(pattern: Path) -> Iterator[Path]:
    """Like `glob`, but ** does not follow symbolic links in a loop."""
    parts = pattern.parts
    at = parts.index("**") if "**" in parts else len(parts)
    tops = map(Path, glob.glob(str(Path(*parts[:at]))))  # noqa: PTH207
    if at == len(parts):
        yield from filter(_belongs, tops) if _has_wildcard(pattern) else tops
        return
    for folder in _folders(filter(Path.is_dir, tops)):
        yield from _matches(Path(glob.escape(str(folder)), *parts[at + 1 :] or ["*"]))


def _folders(tops: Iterable[Path]) -> Iterator[Path]:
    """Yield `tops` and the folders below them, each once, and by its own name before a link's."""
    waiting, seen = sorted(tops, key=_directness), set()
    for top in waiting:
        for parent, names, _ in os.walk(top, onerror=_say_unreadable):
            here = Path(parent).resolve()
            if here in seen:
                names.clear()
                continue
            seen.add(here)
            yield Path(parent)
            names[:] = sorted(name for name in names if not name.startswith(HIDDEN))
            links = filter(Path.is_symlink, (Path(parent, name) for name in names))
            waiting += filter(_belongs, links)


def _belongs(entry: Path) -> bool:
    """Exclude __MACOSX and links to a parent folder, which would pull in unrelated files."""
    leads_up = entry.is_dir() and entry.parent.resolve().is_relative_to(entry.resolve())
    return not leads_up and entry.name != "__MACOSX"


def _files_in(folder: Path) -> list[Path]:
    names = next(os.walk(folder), ("", [], []))[2]
    return [folder / name for name in names if not name.startswith(".")]


def _corpus_among(
    files: list[Path], column: str | None, otherwise: Iterable[Path] = ()
) -> list[Path]:
    """Leave out what describes the data, and files of no known kind."""
    describing = {file for folder in {f.parent for f in files} for file in _describing(folder)}
    files = sorted(set(files) - describing)
    corpus = [file for file in files if kind_of(file)]
    if not corpus and otherwise:
        return [file for file in otherwise if file not in describing] or list(otherwise)
    _say_unread("because of their extensions", [file for file in files if not kind_of(file)])
    if column is not None and any(kind_of(file) != "csv" for file in corpus):
        lacking = {f for f in corpus if kind_of(f) == "csv" and not _has_column(f, column)}
        _say_unread(f"because they lack a column `{column}`", sorted(lacking))
        return [file for file in corpus if file not in lacking]
    return corpus


def _describing(folder: Path) -> Iterator[Path]:
    """Yield a card or licence beside data files, and what `datasets` keeps beside its rows."""
    _, folders, names = next(os.walk(folder), ("", [], []))
    files = [folder / name for name in names if not name.startswith(".")]
    has_folders = any(not name.startswith(HIDDEN) for name in folders)
    if has_folders or any(kind_of(file) in READERS for file in files):
        yield from (file for file in files if file.stem.upper() in CARDS)
    yield from (file for file in files if file.name in DATASETS_OWN)
    if "dataset_info.json" in names:
        yield from folder.glob("cache-*.arrow")  # the results of `map` and `shuffle`
        if "state.json" in names:
            yield folder / "state.json"
            yield from set(folder.glob("*.arrow")) - _saved_shards(folder / "state.json")


def _saved_shards(state: Path) -> set[Path]:
    """Return the files of `save_to_disk`, which leaves those of an earlier save in place."""
    fix = "Save the dataset again."
    try:
        shards = {state.parent / entry["filename"] for entry in read_json(state)["_data_files"]}
    except (KeyError, TypeError):
        raise UserError(f"{state} does not list the dataset's files.", fix) from None
    if missing := sorted(shard for shard in shards if not shard.exists()):
        raise UserError(f"{missing[0]} is missing from its dataset.", fix)
    return shards


def _has_column(file: Path, column: str) -> bool:
    with suppress(UserError):
        return file.is_file() and has_column(file, column)
    return False


def _once(files: list[Path]) -> list[Path]:
    """Of a file's several names, keep the one that goes through the fewest links."""
    names = defaultdict(list)
    for file in files:
        names[os.path.realpath(file)].append(file)
    return [min(same, key=_directness) if same[1:] else same[0] for same in names.values()]


def _directness(path: Path) -> tuple[int, tuple[str, ...]]:
    return sum(part.is_symlink() for part in (path, *path.parents)), path.parts


def _say_unread(why: str, files: list[Path]) -> None:
    if files:
        which = f"{len(files)} files, such as {files[0]}" if len(files) > 1 else files[0]
        print(f"Not read, {why}: {which}", file=sys.stderr)


def _say_unreadable(error: OSError) -> None:
    print(f"Not read: {error.filename}: {error.strerror}", file=sys.stderr)
