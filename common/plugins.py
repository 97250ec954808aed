"""Look up a built-in part by its name, or a user's own by its import path."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from common.errors import UserError, first_line


def find(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """Return `built_in[name]`, or the object at the import path `name`."""
    if not isinstance(name, str) or (name not in built_in and "." not in name):
        raise UserError(
            f"There is no {kind} named {name}.",
            f"Choose one of {', '.join(built_in)}, or give your own as module.name.",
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
