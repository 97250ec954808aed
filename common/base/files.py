"""Atomic file writes, which a kill cannot leave half done, and the matching readers."""

import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from common.base.staging import Stage, contents
from common.errors import RunFailedError, UserError, first_line

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder to, then sync it and put it in `target`'s place.

    Of several writers at once, the last one's stays. The caller must know that `target` is ours.
    """
    with Stage(target).opened() as stage:
        yield stage.new
        stage.seal()
        stage.replace()


@contextmanager
def new_folder(out: str | Path, last: str | None = None) -> Iterator[Path]:
    """Like `written_aside`, for a user's `out=`, which must be new or empty. The first writer wins.

    An empty folder is filled and not replaced, as it may be a mount point or a shell's directory.

    Args:
        last: the file that shows the folder to be complete.
    """
    target = Path(os.path.realpath(Path(out).expanduser()))
    taken = UserError(f"{out} exists, and is not an empty folder.", "Choose a new or empty one.")
    with writing(out):
        exists = os.path.lexists(target)
        if exists and not target.is_dir():
            raise taken
        target.parent.mkdir(parents=True, exist_ok=True)
        if exists and contents(target) and not any(target.glob(".*.partial")):
            raise taken
        # Opening a stage also rolls back the partial move of a killed writer.
        with Stage(target, inside=exists).opened() as stage:
            if exists and contents(target):
                raise taken
            yield stage.new
            stage.seal()
            if exists:
                if not stage.fill(last):
                    raise taken
                return
            try:
                stage.new.rename(target)
            except OSError as error:
                raise (taken if os.path.lexists(target) else error) from None


def keep_others(old: Path, new: Path) -> None:
    """Copy into `new` what only `old` holds, so that a user's files outlive `old`."""
    for entry in old.iterdir() if old.is_dir() else ():
        if os.path.lexists(new / entry.name):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, new / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, new / entry.name, follow_symlinks=False)


@contextmanager
def writing(what: object, otherwise: str = "Choose another out=.") -> Iterator[None]:
    """Convert an OS error from a write into a `UserError` with its cause and a fix."""
    try:
        yield
    except Exception as error:
        if (number := error_number(error)) is None:
            raise
        fix = otherwise
        if number in NO_ROOM:
            fix = "Free some space on that disk, and run the command again."
        elif number in (errno.EACCES, errno.EPERM):
            fix = f"Check its permissions. {otherwise}"
        raise UserError(f"{what} cannot be written: {os.strerror(number)}.", fix) from None


def error_number(error: BaseException) -> int | None:
    """Return the errno behind an error. safetensors, tokenizers and `copytree` only quote it."""
    if isinstance(error, UserError | RunFailedError):
        return None
    if isinstance(error, OSError) and error.errno:
        return error.errno
    quoted = re.search(r"(?:\(os error |\[Errno )(\d+)[)\]]", str(error))
    return int(quoted[1]) if quoted else None


def write_text(target: Path, text: str) -> None:
    with written_aside(target) as aside:
        aside.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2) + "\n")


@contextmanager
def rereadable(path: Path) -> Iterator[Path]:
    """Yield `path`, or a temporary copy if it is a pipe, which gives its bytes only once."""
    with ExitStack() as stack:
        source = None
        with suppress(OSError):  # the caller's own read reports it
            source = stack.enter_context(path.open("rb"))
        if source is None or source.seekable():
            yield path
            return
        with writing(f"The temporary copy of {path}", "Set TMPDIR to another folder."):
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
            with copy.open("wb") as file:
                shutil.copyfileobj(source, file)
        try:
            yield copy
        except UserError as error:
            raise UserError(str(error).replace(str(copy), str(path))) from None


def read_json(path: Path) -> dict[str, Any]:
    return _read_mapping(path, json.loads)


def read_yaml(path: Path) -> dict[str, Any]:
    return _read_mapping(path, yaml.safe_load)


def whole_lines(path: Path) -> list[dict[str, Any]]:
    """Return the objects in a JSON Lines log, skipping any line that a kill left incomplete."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, TypeError):
            rows.append(dict(json.loads(line)))
    return rows


def require_format(what: object, found: object, newest: int) -> None:
    """Refuse something stored in a format that this release does not know."""
    if found is None:
        raise UserError(
            f"{what} names no format: it is damaged, or proteus-mone did not write it.",
            "Move it away, or choose another folder.",
        )
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(
            f"{what} has format {found}, and this release reads formats up to {newest}.",
            "Upgrade proteus-mone.",
        )


def parse_fault(error: Exception) -> str:
    """Like `first_line`, which for YAML would say neither what is wrong nor where."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        where = "" if mark.name.startswith("<") else f" of {mark.name}"
        return f"line {mark.line + 1}{where}: {error.problem}"
    return first_line(error)


def _read_mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    fix = "Check the path, or restore the file from a copy."
    try:
        value = parse(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read: {parse_fault(error)}.", fix) from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold keys and values.", fix)
    return value
