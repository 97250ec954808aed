"""A config as plain values, before it is parsed."""

from pathlib import Path
from typing import Any, NoReturn

import yaml

from common.errors import UserError

Values = dict[str, Any]


class FileValues(dict[str, Any]):
    """Keys from a file. Asking for one that it lacks names the file and the key."""

    path: Path
    prefix: str

    def __missing__(self, key: str) -> NoReturn:
        raise lacks_key(self.path, f"{self.prefix}{key}")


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


yaml.SafeDumper.add_representer(FileValues, yaml.SafeDumper.represent_dict)
