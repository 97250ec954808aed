"""All the keys of one verb, and what the command line needs to know of them."""

from collections.abc import Mapping
from typing import ClassVar

from common.config.section import Section
from common.config.values import Values
from common.errors import UserError


class CommandConfig(Section):
    # By group, the shipped options that the verb takes, where it does not take all.
    options: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Whether `out` is a run folder, which the same command resumes.
    trains: ClassVar[bool] = False

    @classmethod
    def instead_of(cls, key: str, values: Values) -> UserError | None:
        """Return the refusal of an unknown key, if there is better advice than the nearest one."""
        return None

    @classmethod
    def passes_on(cls, key: str) -> bool:
        """Return whether a key is meant for the jobs that the verb starts."""
        return False

    @property
    def chosen_out(self) -> str | None:
        return self._given.get("out")

    @property
    def destination(self) -> str | None:
        """The folder or file that the verb writes."""
        return self.chosen_out or self._given.get("run")

    @property
    def is_on_one_device(self) -> bool:
        trainer = self._given.get("trainer", {})
        return (trainer.get("devices", 1), trainer.get("num_nodes", 1)) == (1, 1)


class Undeclared(CommandConfig):
    """The config of a verb whose YAML names no section."""

    is_open = True
