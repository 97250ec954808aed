"""Reading our files. `atomic.py` writes them."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from common.base.atomic import writing
from common.errors import UserError, first_line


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
    return _objects(path.read_bytes() if path.is_file() else b"")


def last_lines(path: Path, size: int = 2**14) -> list[dict[str, Any]]:
    """Like `whole_lines`, for the last `size` bytes of a log that may be removed at any time."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return _objects(file.read())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return []
        raise


def _objects(content: bytes) -> list[dict[str, Any]]:
    rows = []
    for line in content.splitlines():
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
