"""The base class of a subcommand's config."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from common.config.catalog import COMMON, CONFIGS, groups_in, options_in
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError


class CommandConfig(Section):
    # The file in configs/ that picks the subcommand's groups, if it has any.
    yaml_file: ClassVar[str | None] = None
    # The options that the subcommand accepts, for each group where it does not accept them all.
    options: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Whether `out` is a run folder, which the same command resumes.
    trains: ClassVar[bool] = False

    @classmethod
    def folders(cls) -> list[Path]:
        """Return the shipped folders that the subcommand sees, with its program's own first."""
        return [(CONFIGS / cls.yaml_file).parent, COMMON] if cls.yaml_file else [COMMON]

    @classmethod
    def groups(cls) -> dict[str, list[str]]:
        """Return the shipped options of each group that the subcommand takes."""
        groups = {}
        for group in groups_in(CONFIGS / cls.yaml_file) if cls.yaml_file else ():
            shipped = sorted(name for folder in cls.folders() for name in options_in(folder, group))
            groups[group] = [name for name in shipped if name in cls.options.get(group, shipped)]
        return groups

    @classmethod
    def instead_of(cls, key: str, values: Values) -> UserError | None:
        """Return a specific error for an unknown key, or None to suggest the nearest key."""
        return None

    @classmethod
    def implied_groups(cls, given: Collection[str]) -> list[str]:
        """Return the options, such as `recipe=a`, that the keys of a new command choose."""
        return []

    @classmethod
    def settled(cls, values: Values, given: Collection[str]) -> Values:
        """Return the composed keys, with any section that another key replaces.

        Args:
            given: the keys and groups that the command itself sets.
        """
        return values

    @classmethod
    def passes_on(cls, key: str) -> bool:
        """Return whether a key is meant for the jobs that the subcommand starts."""
        return False

    @property
    def destination(self) -> str | None:
        """The folder or file that the subcommand writes."""
        return getattr(self, "out", None) or getattr(self, "run", None)

    @property
    def is_on_one_device(self) -> bool:
        """Lightning starts further ranks by running the process's own command line again."""
        return not hasattr(self, "trainer") or self.trainer.is_single
