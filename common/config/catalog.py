"""The shipped YAML files. A program sees those of its own folder and of configs/common/."""

from functools import cache
from pathlib import Path

from common.base.files import read_yaml

# A wheel holds a copy of configs/ in this package; a checkout has it at the top.
_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
COMMON = CONFIGS / "common"


def options_in(folder: Path, group: str) -> list[str]:
    return sorted(file.stem for file in folder.glob(f"{group}/*.yaml"))


@cache
def groups_in(file: Path) -> list[str]:
    """Return the groups that a subcommand's YAML file chooses from, itself or through another."""
    groups = []
    for entry in read_yaml(file).get("defaults", []):
        if isinstance(entry, dict):
            groups += [group.removeprefix("optional ") for group in entry]
        elif (sibling := file.parent / f"{entry.lstrip('/')}.yaml").is_file():
            groups += groups_in(sibling)
    return sorted(groups)


@cache
def shipped_targets(group: str) -> dict[str, str | None]:
    """Return the `_target_` of each option of a group, in either program."""
    files = sorted(CONFIGS.glob(f"*/{group}/*.yaml"), key=lambda file: file.stem)
    return {file.stem: read_yaml(file).get("_target_") for file in files}
