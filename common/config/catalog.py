"""The shipped YAML files: where they are, and the section and groups of each command."""

import pkgutil
import re
from functools import cache
from pathlib import Path

from common.base.files import read_yaml
from common.config.command import CommandConfig, Undeclared
from common.config.values import Values

# A wheel holds a copy of configs/ in this package; a checkout has it at the top.
_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@cache
def all_schemas() -> dict[str, type[CommandConfig]]:
    """Return, by the name of each command's YAML, the section that its `# @schema` line names."""
    texts = {file.stem: file.read_text("utf-8") for file in sorted(CONFIGS.glob("*.yaml"))}
    headers = {name: re.match(r"# @schema (\S+)", text) for name, text in texts.items()}
    return {name: pkgutil.resolve_name(header[1]) for name, header in headers.items() if header}


def schema_of(name: str) -> type[CommandConfig]:
    return all_schemas().get(name, Undeclared)


def program_of(name: str) -> str:
    """Return the package that declares the section of the config `name`."""
    return schema_of(name).__module__.partition(".")[0]


def own_folder(name: str) -> Path:
    """Return the folder of the groups that only the program of the config `name` chooses from."""
    return CONFIGS / program_of(name)


def is_group(name: str) -> bool:
    return name in _all_groups()


def groups_of(name: str) -> dict[str, list[str]]:
    """Return the shipped options of each group that the command of the config `name` takes."""
    taken = schema_of(name).options
    groups = {}
    for group in sorted(_groups(name)):
        shipped = sorted({*options_in(CONFIGS, group), *options_in(own_folder(name), group)})
        groups[group] = [option for option in shipped if option in taken.get(group, shipped)]
    return groups


def options_in(folder: Path, group: str) -> list[str]:
    return sorted(file.stem for file in folder.glob(f"{group}/*.yaml"))


@cache
def shipped_targets(group: str) -> dict[str, str | None]:
    """Return each option's `_target_`."""
    options = options_in(CONFIGS, group)
    return {option: _read(f"{group}/{option}").get("_target_") for option in options}


@cache
def _all_groups() -> set[str]:
    return {file.parent.name for file in CONFIGS.glob("*/**/*.yaml")}


def _groups(name: str) -> list[str]:
    groups: list[str] = []
    for entry in _read(name).get("defaults", []) if name in all_schemas() else []:
        if isinstance(entry, dict):
            groups += filter(is_group, entry)
        elif entry != "_self_":
            groups += _groups(entry)
    return groups


@cache
def _read(name: str) -> Values:
    return read_yaml(CONFIGS / f"{name}.yaml")
