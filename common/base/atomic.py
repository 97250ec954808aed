"""Atomic writes, which a kill cannot leave half done, and the errors that a write can end in."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.base.staging import Stage, contents
from common.errors import RunFailedError, UserError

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


def write_json(target: Path, value: object) -> None:
    write_text(target, json.dumps(value, indent=2) + "\n")
