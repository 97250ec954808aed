"""The base class of a subcommand's config."""

from collections.abc import Mapping
from typing import ClassVar

from common.config.section import Section
from common.config.values import Values
from common.errors import UserError


class CommandConfig(Section):
    # The options that the subcommand accepts, for each group where it does not accept them all.
    options: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Whether `out` is a run folder, which the same command resumes.
    trains: ClassVar[bool] = False

    @classmethod
    def instead_of(cls, key: str, values: Values) -> UserError | None:
        """Return a specific error for an unknown key, or None to suggest the nearest key."""
        return None

    @classmethod
    def passes_on(cls, key: str) -> bool:
        """Return whether a key is meant for the jobs that the subcommand starts."""
        return False

    @property
    def chosen_out(self) -> str | None:
        return self._given.get("out")

    @property
    def destination(self) -> str | None:
        """The folder or file that the subcommand writes."""
        return self.chosen_out or self._given.get("run")

    @property
    def is_on_one_device(self) -> bool:
        trainer = self._given.get("trainer", {})
        return (trainer.get("devices", 1), trainer.get("num_nodes", 1)) == (1, 1)


class Undeclared(CommandConfig):
    """The config of a subcommand whose YAML names no section."""

    is_open = True
