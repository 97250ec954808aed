"""Writing so that a kill at any moment leaves the old or the new, and reading what we wrote."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from common.errors import UserError, first_line


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a path beside `target` to write a file or folder to, then sync it and move it there.

    Only one process may write a target at a time.
    """
    aside = target.with_name(f".{target.name}.partial")
    _remove(aside)
    try:
        yield aside
        for path in [aside] if aside.is_file() else filter(Path.is_file, aside.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if aside.is_dir() and target.is_dir():
            shutil.rmtree(target)
        aside.replace(target)
    finally:
        _remove(aside)


@contextmanager
def new_folder(out: str | Path) -> Iterator[Path]:
    """Like `written_aside`, for a user's `out=`, which must be new or empty."""
    target = Path(out).expanduser().resolve()
    try:
        if target.exists() and (target.is_file() or any(target.iterdir())):
            raise UserError(f"{out} already holds something.", "Choose a new or empty folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with written_aside(target) as aside:
            yield aside
    except OSError as error:
        raise UserError(
            f"{out} cannot be written: {first_line(error)}.", "Choose another out=."
        ) from None


def write_text(target: Path, text: str) -> None:
    with written_aside(target) as aside:
        aside.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    return _read_mapping(path, json.loads)


def read_yaml(path: Path) -> dict[str, Any]:
    return _read_mapping(path, yaml.safe_load)


def whole_lines(path: Path) -> list[dict[str, Any]]:
    """Return the objects of a log that we append to, less any line that a kill cut short."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError, TypeError):
            rows.append(dict(json.loads(line)))
    return rows


def require_format(what: object, found: object, newest: int) -> None:
    """Refuse something stored in a format that this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(
            f"{what} has format {found}, and this release reads formats up to {newest}.",
            "Upgrade proteus-mone.",
        )


def _read_mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    fix = "Check the path, or restore the file from a copy."
    try:
        value = parse(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}.", fix) from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold keys and values.", fix)
    return value


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
