"""Which keys a verb's config may hold and must hold, as the shipped YAML files declare them."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from common.files import read_yaml
from common.run_folder import LATER_KEYS

# A wheel holds a copy of configs/ in this package; a checkout has it at the top.
_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# By config, the sections whose keys are a constructor's arguments. It refuses the rest itself.
CHECKED_WHEN_BUILT = {
    "proteus": ("model", "schedule", "data", "optimizer", "trainer"),
    "proteus_bench": ("model", "schedule"),
    "proteus_eval": ("eval", "method"),
    "mone": ("memory", "data", "optimizer", "trainer"),
    "mone_bench": ("memory",),
    "mone_cost": ("memory",),
    "mone_eval": ("eval", "method", "data"),
}
# Keys of `train` that no YAML declares. `bench` and `cost` take them with the others.
UNDECLARED = {"trainer.deterministic", "trainer.detect_anomaly", "trainer.profiler"}
# Older runs lack these, besides `LATER_KEYS`.
MAY_BE_ABSENT = {"dry_run", "memory.key_lags", "memory.horizon", "trainer.gradient_norm_limit"}

Keys = dict[str, Any]  # by dotted name


def dotted(node: dict[str, Any], prefix: str = "") -> Keys:
    keys: Keys = {}
    for key, value in node.items():
        name = f"{prefix}{key}"
        keys |= dotted(value, f"{name}.") if isinstance(value, dict) and value else {name: value}
    return keys


def unused_keys(name: str, config: dict[str, Any]) -> list[str]:
    """Return the keys of `config` that the verb of the config `name` would never read."""
    given, (own, groups) = dotted(config), _declared(CONFIGS / f"{name}.yaml")
    known = set(own) | (UNDECLARED if "trainer.max_steps" in own else set())
    checked = set(CHECKED_WHEN_BUILT.get(name, ()))
    for group in groups:
        options, target = _options(name, group, given), f"{group}._target_"
        known.update(*options)
        if all(option.get(target) != given.get(target) for option in options):
            # A user's own class takes keys of its own, and a task is also handed `data`.
            checked |= {group, "data"} if group == "eval" else {group}
    return [key for key in given if key not in known and key.partition(".")[0] not in checked]


def missing_keys(name: str, config: dict[str, Any]) -> list[str]:
    """Return the keys that every config of this verb has, and `config` lacks."""
    given, (own, groups) = dotted(config), _declared(CONFIGS / f"{name}.yaml")
    needed = set(own)
    for group in groups:
        needed |= set.intersection(*map(set, _options(name, group, given)))
    later = {prefix + key for prefix, keys in LATER_KEYS.items() for key in keys}
    return sorted(needed - given.keys() - MAY_BE_ABSENT - later)


def _options(name: str, group: str, given: Keys) -> list[Keys]:
    """Return the group's options: of those that no constructor checks, the one that is named."""
    options = [_declared(file)[0] for file in sorted(CONFIGS.glob(f"{group}/*.yaml"))]
    key = f"{group}.name"
    if key not in given or group in CHECKED_WHEN_BUILT.get(name, ()):
        return options
    return [option for option in options if option.get(key) == given[key]] or options


@cache
def _declared(file: Path) -> tuple[Keys, list[str]]:
    """Return the keys of a YAML file and of those that it includes, and the groups it offers."""
    node = read_yaml(file) if re.search(r"^\w", text := file.read_text("utf-8"), re.M) else {}
    package = "" if file.parent == CONFIGS else file.parent.name
    if header := re.match(r"# @package _global_\.?(\w*)", text):
        package = header[1]
    defaults, groups = node.pop("defaults", []), []
    keys = dotted(node, package and f"{package}.")
    for entry in defaults:
        if isinstance(entry, dict):
            groups += [group for group in entry if (CONFIGS / group).is_dir()]
        elif entry != "_self_":
            folder = CONFIGS if entry.startswith("/") else file.parent
            included, offered = _declared(folder / f"{entry.lstrip('/')}.yaml")
            keys, groups = included | keys, groups + offered
    return keys, groups
