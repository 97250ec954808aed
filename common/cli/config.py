"""From a command's arguments to its validated config.

the YAML groups, or a saved config, or a parent's config
+ the overrides -> + the fields' defaults -> resolved -> `Section.parse`
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, TypeVar

from common.cli.arguments import key_of
from common.cli.inheritance import compose_child, parent_of
from common.cli.literal import literal_keys, split_literal
from common.cli.reference import unknown_key
from common.cli.yaml_files import YamlFiles, escaped
from common.config.command import CommandConfig
from common.config.key import declared_name
from common.config.values import Values, assign, dotted
from common.errors import UserError

Config = TypeVar("Config", bound=CommandConfig)


class Composer(Generic[Config]):
    """Composes the config of a subcommand.

    Args:
        schema: the section that declares the subcommand's keys.
        config_dir: a folder with further YAML files for the groups, and the modules they name.
        saved: a run's `config.yaml`, to start from in place of the groups.
    """

    def __init__(
        self, schema: type[Config], config_dir: str | None = None, saved: str | None = None
    ) -> None:
        self.schema = schema
        self.files = YamlFiles(schema, config_dir)
        self.saved = saved

    def load(self, arguments: Sequence[str] = ()) -> Config:
        """Return the validated config. This is the only place where a command is validated."""
        values = self.compose(arguments)
        self.schema.check_limits(values)
        return self.schema.parse(values)

    def compose(self, arguments: Sequence[str] = ()) -> Values:
        """Return every key with its value. An unknown key is refused, but no value is checked."""
        literal, overrides = split_literal(arguments, literal_keys(self.schema))
        _refuse_hydras_own(overrides)
        given = [*map(key_of, overrides), *(key for key in literal if literal[key] is not None)]
        if self.saved is not None:
            composed = self._compose_saved(Path(self.saved).expanduser(), overrides)
        elif self.schema.trains and (parent := parent_of(literal)):
            is_branch = bool(literal.get("resume_from"))
            composed = compose_child(self.files, parent, overrides, is_branch)
        else:
            composed = self.files.compose([*self.schema.implied_groups(given), *overrides])
        for key, value in literal.items():
            if not self._takes(key, composed):
                raise unknown_key(self.schema, key, composed)
            assign(composed, key, escaped(value))
        composed = self.schema.settled(composed, given)
        values = self.files.resolve(composed)
        for key in self.schema.unknown_keys(values):
            # A key of the user's own is in use if another is interpolated from it.
            if f"${{{key}}}" not in str(composed):
                raise unknown_key(self.schema, key, values)
        return values

    def _takes(self, key: str, values: Values) -> bool:
        """A mixture's part checks its own keys."""
        section = key.rpartition(".")[0]
        is_in_part = declared_name(key) != key and f"{section}._target_" in dotted(values)
        return is_in_part or key in (*dotted(values), *self.schema.known_keys(values))

    def _compose_saved(self, path: Path, overrides: list[str]) -> Values:
        saved = self.files.read_saved(path, to_train=True)
        keys = set(map(key_of, overrides))
        if groups := keys & self.files.groups.keys():
            cause = f"{min(groups)}= cannot be chosen with --config."
            raise UserError(cause, "Override single keys.")
        # A saved config is resolved, so nothing in it follows a change to another key.
        followed = keys & {"data.context", "trainer.max_steps"}
        if followed and "schedule" in saved and "schedule.horizon" not in keys:
            raise UserError(
                f"With --config, schedule.horizon is not updated when {min(followed)} changes.",
                "Set schedule.horizon too.",
            )
        self.files.require_trusted(saved, overridden=keys)
        return self.files.compose(overrides, start=escaped(saved))


def _refuse_hydras_own(overrides: list[str]) -> None:
    for override in overrides:
        if override.startswith("~"):
            raise UserError(f"`{override}` would delete a key.", "Give it a value instead.")
        if re.match(r"hydra[./]", key := key_of(override)):
            raise UserError(f"{key} has no effect here.", "Leave it out; out= sets the folder.")
