"""A config as plain values, before it is parsed."""

from typing import Any

from common.errors import UserError

Values = dict[str, Any]


def lacks_key(where: object, key: str) -> UserError:
    return UserError(f"{where} lacks the key {key}.", "Put it back; `--cfg job` shows every key.")


def dotted(node: Values, prefix: str = "") -> Values:
    """Return the values by their dotted names."""
    keys: Values = {}
    for key, value in node.items():
        name = f"{prefix}{key}"
        keys |= dotted(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return keys


def assign(node: Values, key: str, value: object) -> None:
    """Set a dotted key, in place."""
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(node := node.setdefault(parent, {}), dict):
            raise UserError(
                f"{parent}={node} is a single value, so {key} cannot be set.",
                f"Leave out {parent}=.",
            )
    node[leaf] = value
