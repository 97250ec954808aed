"""Defaults that have changed between releases, and the runs that keep the earlier ones."""

from collections.abc import Collection
from functools import cache
from typing import Any

from common.base.files import read_yaml
from common.config.catalog import CONFIGS
from common.config.command import CommandConfig
from common.config.values import Values, dotted
from common.runs.folder import RunFolder


@cache
def _history() -> dict[str, Any]:
    return read_yaml(CONFIGS / "changed_defaults.yaml")


def current_version() -> int:
    return _history()["version"]


def version_of(config: CommandConfig) -> int | None:
    """Return the defaults version of the run in the config's `out`, or None if there is no run."""
    record = RunFolder(out).record() if config.trains and (out := config.chosen_out) else {}
    return record.get("defaults", 1) if record else None


def earlier_values(config: Values, given: Collection[str], version: int) -> Values:
    """Return the keys whose default differed in `version`, unless the command has `given` them."""
    values = dotted(config)
    return {
        change["key"]: change["was"]
        for change in _history()["changes"]
        if change["version"] > version
        and change["key"] not in given
        and values.get(change["key"]) == change["now"]
        and all(values.get(key) in options for key, options in change.get("if", {}).items())
    }
