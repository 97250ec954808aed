"""Look up a built-in part by its name, or a user's own by its import path."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from common.errors import UserError, first_line

T = TypeVar("T")


def find(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """Return `built_in[name]`, or the object at the import path `name`."""
    if not isinstance(name, str) or (name not in built_in and "." not in name):
        raise UserError(
            f"There is no {kind} named {name}.",
            f"Choose from: {', '.join([*built_in, 'your own, as module.name'])}.",
        )
    if name in built_in:
        return built_in[name]
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"The {kind} {name} cannot be imported: {first_line(error)}.",
            "Install its module, put it on PYTHONPATH, or pass its folder with --config-dir.",
        ) from None


def find_subclass(kind: str, name: str, built_in: Mapping[str, Any], base: type) -> Any:
    """Like `find`. Saved files name their parts, so nothing but a subclass of `base` is taken."""
    found = find(kind, name, built_in)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(
            f"{name} cannot serve as the {kind}.",
            f"Name a subclass of {base.__module__}.{base.__name__}.",
        )
    return found


def call(group: str, function: Callable[..., T], settings: Mapping[str, Any], *first: Any) -> T:
    """Call `function` with the keys of a config group, refusing those that it does not take."""
    try:
        inspect.signature(function).bind(*first, **settings)
    except TypeError as error:
        raise UserError(f"The `{group}` keys do not fit: {error}.", "See --cfg job.") from None
    return function(*first, **settings)


def build(group: str, settings: Mapping[str, Any], base: type) -> Any:
    """Build a group's `_target_`. Hydra's `instantiate` would interpolate literal paths."""
    settings = dict(settings)
    return call(group, find_subclass(group, settings.pop("_target_", None), {}, base), settings)
