"""A run's `config.yaml`, which a user may have edited: writing it and reading it back.

The file does not say which command wrote it, so a key gets its marks from the imported programs.
"""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from common.base.files import read_yaml
from common.config.fields import FREE, Mark
from common.config.key import Key, declared_name
from common.config.training import TrainingConfig
from common.config.values import Values
from common.runs import upgrade

# A number to Hydra, but text to PyYAML, which wants a dot and a signed exponent.
EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


def _trainings() -> tuple[type[TrainingConfig], ...]:
    return (TrainingConfig, *(each for each in TrainingConfig.__subclasses__() if each.trains))


def marked(mark: Mark) -> dict[str, Key]:
    return _marked(mark, _trainings())


@cache
def _marked(mark: Mark, schemas: tuple[type[TrainingConfig], ...]) -> dict[str, Key]:
    return {name: key for schema in schemas for name, key in schema.marked(mark).items()}


def completed(config: Values) -> Values:
    """Return a run's config with the default of each key that it lacks."""
    schema = min(_trainings(), key=lambda each: len(each.unknown_keys(config)))
    return schema.with_defaults(config)


def config_text(config: Values) -> str:
    """PyYAML would read an unescaped U+0085 back as a line break."""
    versioned = {"format": upgrade.CONFIG_FORMAT} | config
    return yaml.safe_dump(versioned, sort_keys=False, allow_unicode="\\x85" not in repr(config))


def read_config(path: Path, literal: Collection[str] = (), to_train: bool = False) -> Values:
    """Return the file's upgraded keys, with each value as the command line would have read it.

    Args:
        literal: the keys that hold text, besides those of a training.
        to_train: refuse a config that can no longer be trained as it was.
    """

    def read(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: read(x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
        if isinstance(value, list):
            return [read(item, key) for item in value]
        if declared_name(key) in (*literal, *marked(Mark.TEXT), *marked(Mark.PATH)):
            return None if value is None else str(value)
        return float(value) if isinstance(value, str) and EXPONENT_FORM.fullmatch(value) else value

    saved = read_yaml(path)
    if to_train:
        upgrade.require_trainable(saved, path)
    return read(upgrade.config(saved), "")


def flatten(config: Values, prefix: str = "") -> Values:
    """Return the dotted keys that shape the training, with their values."""
    flat: Values = {}
    for key, value in config.items():
        if (name := f"{prefix}{key}") not in marked(FREE):
            flat |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def is_free(key: str) -> bool:
    """Return whether a key or a group leaves the training unchanged."""
    return any(f"{key}.".startswith(f"{free}.") for free in marked(FREE))
