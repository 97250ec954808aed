"""Reading a run's `config.yaml`, which a user may have edited."""

import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from common.errors import UserError
from common.files import read_yaml

# Free text and paths, which Hydra's grammar would refuse, sweep or interpolate.
TEXT_KEYS = ("prompt", "question", "prefix", "method.query_prefix", "method.passage_prefix")
PATH_KEYS = (
    *("out", "run", "context", "memory_file", "tokenizer.name", "backbone.name", "data.haystack"),
    *("method.encoder", "hf", "eval.data_dir"),
    *("data.path", "data.validation_path", "data.cache_dir", "data.column"),
)
# A number to Hydra, but text to PyYAML, which wants a dot and a signed exponent.
EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


class Section(dict[str, Any]):
    """Keys from a file. Asking for one that it lacks names the file and the key."""

    path: Path
    prefix: str

    def __missing__(self, key: str) -> NoReturn:
        raise lacks_key(self.path, f"{self.prefix}{key}")


def read_config(path: Path) -> dict[str, Any]:
    """Return the file's keys, with each value as the command line would have read it."""

    def read(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            section = Section()
            section.path, section.prefix = path, key and f"{key}."
            section.update({k: read(item, f"{section.prefix}{k}") for k, item in value.items()})
            return section
        if isinstance(value, list):
            return [read(item, key) for item in value]
        if key in (*TEXT_KEYS, *PATH_KEYS):
            return None if value is None else str(value)
        return float(value) if isinstance(value, str) and EXPONENT_FORM.fullmatch(value) else value

    return read(read_yaml(path), "")


def lacks_key(path: Path, key: str) -> UserError:
    return UserError(f"{path} lacks the key {key}.", "Put it back; `--cfg job` shows every key.")


yaml.SafeDumper.add_representer(Section, yaml.SafeDumper.represent_dict)
