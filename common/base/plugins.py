"""Look up a built-in part by its name, or a user's own by its import path.

Importing a module runs it. So a name that was read from a saved file, which may be a download,
imports nothing unless the user has opted in.
"""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

from common.errors import UserError, first_line

T = TypeVar("T")

_trusted_folders: set[Path] = set()
_trusting = ContextVar("trusting", default=False)


class SavedName(str):
    """An import path that was read from a file. The type survives copies of a config."""


def as_saved(name: object) -> object:
    return SavedName(name) if isinstance(name, str) and "." in name else name


def trust_folder(folder: Path) -> None:
    """Let saved files name the modules in `folder`, and whatever its groups' YAML files name."""
    _trusted_folders.add(folder)


@contextmanager
def trusting_saved_names(trusted: bool) -> Iterator[None]:
    token = _trusting.set(trusted)
    try:
        yield
    finally:
        _trusting.reset(token)


def require_trusted(kind: str, name: object) -> None:
    """Refuse a saved `name` that would import a module for which the user has not asked."""
    if not isinstance(name, str) or "." not in name or _trusting.get() or _is_imported(name):
        return
    package = re.split("[.:]", name)[0]
    for folder in _trusted_folders:
        texts = (file.read_text("utf-8", errors="replace") for file in folder.glob("*/*.yaml"))
        if any(name in re.findall(r"\w[\w.:]*", text) for text in texts):
            return
        # configs/data is no Python package, although the import system would take it for one.
        found = PathFinder.find_spec(package, [str(folder)])
        if found and (found.origin or any((folder / package).rglob("*.py"))):
            return
    raise UserError(
        f"A saved file names the {kind} {name}, and importing that would run its code.",
        "If you trust it, pass its folder with --config-dir. In Python, import its module first, "
        "or load with trust_remote_code=True.",
    )


def _is_imported(name: str) -> bool:
    """Look through namespaces only, as a lazy module imports what it is asked for."""
    package, *parts = re.split("[.:]", name)
    found = sys.modules.get(package)
    for part in parts:
        found = None if found is None else inspect.getattr_static(found, part, None)
    return found is not None


def find(kind: str, name: str, built_in: Mapping[str, object]) -> Any:
    """Return `built_in[name]`, or the object at the import path `name`."""
    if not isinstance(name, str) or (name not in built_in and "." not in name):
        raise UserError(
            f"There is no {kind} named {name}.",
            f"Choose from: {', '.join([*built_in, 'your own, as module.name'])}.",
        )
    if name in built_in:
        return built_in[name]
    if isinstance(name, SavedName):
        require_trusted(kind, name)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if name.startswith(("common.", "mone.", "proteus.")):
            fix = f"Give a built-in one by its name: {', '.join(built_in)}."
        elif isinstance(error, ModuleNotFoundError):
            fix = "Install its module, put it on PYTHONPATH, or pass its folder with --config-dir."
        else:
            fix = "Check that name, and its module's imports. CHANGELOG.md lists renamed ones."
        raise UserError(
            f"The {kind} {name} cannot be imported: {first_line(error)}.", fix
        ) from None


def find_subclass(
    kind: str, name: str, built_in: Mapping[str, object], base: type | tuple[type, ...]
) -> Any:
    """Like `find`. Saved files name their parts, so nothing but a subclass of `base` is taken."""
    found = find(kind, name, built_in)
    if not (isinstance(found, type) and issubclass(found, base)):
        bases = base if isinstance(base, tuple) else (base,)
        names = " or ".join(f"{each.__module__}.{each.__name__}" for each in bases)
        raise UserError(f"{name} cannot be used as the {kind}.", f"Name a subclass of {names}.")
    return found


def call(
    group: str, function: Callable[..., T], settings: Mapping[str, object], *first: object
) -> T:
    """Call `function` with the keys of a config group, refusing those that it does not take."""
    try:
        inspect.signature(function).bind(*first, **settings)
    except TypeError as error:
        raise UserError(f"The `{group}` keys do not fit: {error}.", "See --cfg job.") from None
    return function(*first, **settings)
