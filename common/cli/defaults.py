"""Defaults that have changed between releases, and the runs that keep the earlier ones."""

from collections.abc import Collection
from functools import cache
from typing import Any

from common.cli.keys import CONFIGS, dotted
from common.files import read_yaml
from common.run_folder import RunFolder


@cache
def _history() -> dict[str, Any]:
    return read_yaml(CONFIGS / "changed_defaults.yaml")


def current_version() -> int:
    return _history()["version"]


def version_of(config: dict[str, Any]) -> int | None:
    """Return the version that the run in a training config's `out` began with, if it has begun."""
    trains = "checkpoint" in config and "repeats" not in config and config.get("out")
    record = RunFolder(config["out"]).record() if trains else {}
    return record.get("defaults", 1) if record else None


def earlier_values(config: dict[str, Any], given: Collection[str], version: int) -> dict[str, Any]:
    """Return the keys whose default differed in `version`, unless the command has `given` them."""
    values = dotted(config)
    return {
        change["key"]: change["was"]
        for change in _history()["changes"]
        if change["version"] > version
        and change["key"] not in given
        and values.get(change["key"]) == change["now"]
    }
