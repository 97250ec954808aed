"""From a command's overrides to a plain, resolved config."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from common.base.files import parse_fault
from common.base.plugins import require_trusted, trust_folder
from common.cli.arguments import key_of
from common.cli.defaults import earlier_values, version_of
from common.cli.inheritance import (
    RECIPES,
    choices_of,
    inherited,
    inherits_from,
    kept_settings,
    rules_of,
)
from common.cli.literal import split_literal
from common.config import stored
from common.config.command import CommandConfig
from common.config.fields import Mark
from common.config.key import Key, declared_name
from common.config.reference import nearest, offered_groups, unknown_key
from common.config.values import Values, assign, dotted, lacks_key
from common.errors import UserError
from common.runs.folder import RunFolder

Config = TypeVar("Config", bound=CommandConfig)


@dataclass(frozen=True)
class Composer(Generic[Config]):
    """Composes the config of a subcommand.

    Args:
        config_dir: a folder with further YAML files for the groups, and the modules they name.
        saved: a run's `config.yaml`, to start from in place of the defaults.
    """

    schema: type[Config]
    config_dir: str | None = None
    saved: str | None = None

    def load(self, arguments: Sequence[str] = ()) -> Config:
        """Return the validated config."""
        config = self.compose(arguments)
        self.schema.check_limits(config)
        return self.schema.parse(config)

    def compose(self, arguments: Sequence[str] = ()) -> Values:
        """Return the config, unless a key is unknown. Its values are not checked."""
        literal, overrides = self._split_literal(arguments)
        with self._hydra(overrides):
            composed = self._compose(overrides, literal)
            for key, value in literal.items():
                if not self._takes(key, composed):
                    raise unknown_key(self.schema, key, composed)
                assign(composed, key, _escaped(value))
            config = self._resolved(composed)
        for key in self.schema.unknown_keys(config):
            # A key of the user's own is in use if another is interpolated from it.
            if f"${{{key}}}" not in str(composed):
                self._refuse_unused(key, config)
        if self.saved is None and (version := version_of(self.schema.view(config))):
            for key, value in earlier_values(config, set(map(key_of, arguments)), version).items():
                assign(config, key, value)
        return config

    def sweep(self, arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
        """Return each job's name, made of its swept keys, and its arguments."""
        _, overrides = self._split_literal(arguments)
        choices: list[list[str]] = []
        swept = []
        with self._hydra(overrides):
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
            for argument in arguments:
                parsed = parser.parse_overrides([argument] if argument in overrides else [])
                if parsed and parsed[0].is_sweep_override():
                    swept.append(len(choices))
                    key, values = parsed[0].get_key_element(), parsed[0].sweep_string_iterator()
                    choices.append([f"{key}={value}" for value in dict.fromkeys(values)])
                else:
                    choices.append([argument])
        return [
            (",".join(sorted(job[i].lstrip("+") for i in swept)).replace("/", "_"), list(job))
            for job in itertools.product(*choices)
        ]

    def groups(self) -> dict[str, list[str]]:
        """Return the options of each group that the config lets a user choose."""
        return offered_groups(self.schema, self.config_dir)

    def _marked(self, mark: Mark) -> dict[str, Key]:
        """Include the marks of `train`, as a user's class may take `data.path` in any command."""
        return stored.marked(mark) | self.schema.marked(mark)

    def _split_literal(self, arguments: Sequence[str]) -> tuple[Values, list[str]]:
        return split_literal(arguments, self._marked(Mark.TEXT) | self._marked(Mark.PATH))

    def _takes(self, key: str, config: Values) -> bool:
        """A mixture's part checks its own keys when it is built."""
        section = key.rpartition(".")[0]
        is_in_part = declared_name(key) != key and f"{section}._target_" in dotted(config)
        return is_in_part or key in (*dotted(config), *self.schema.known_keys(config))

    def _refuse_unused(self, key: str, config: Values) -> None:
        """Refuse an unknown key, unless the run in `out` was started with it."""
        out = self.schema.view(config).chosen_out if self.schema.trains else None
        if not (out and RunFolder(out).record() and key in dotted(RunFolder(out).config())):
            raise unknown_key(self.schema, key, config)
        print(f"{key} is ignored: there is no such key.", file=sys.stderr)

    def _compose(self, overrides: list[str], literal: Values) -> Values:
        if deleted := [override for override in overrides if override.startswith("~")]:
            raise UserError(f"`{deleted[0]}` would delete a key.", "Give it a value instead.")
        for key in map(key_of, overrides):
            if re.match(r"hydra[./]", key):
                raise UserError(f"{key} has no effect here.", "Leave it out; out= sets the folder.")
        # A field with a default may have no line in the YAML, and Hydra would ask for a `+`.
        declared = {key.name for key in self.schema.all_keys()} - self.groups().keys()
        overrides = [
            f"++{o}" if declared_name(o.partition("=")[0]) in declared else o for o in overrides
        ]
        if self.saved is not None:
            return self._compose_saved(Path(self.saved).expanduser(), overrides)
        parent = inherits_from(literal) if self.schema.trains else None
        if parent is None or not (saved := self._config_of(parent)):
            return self._from_yaml(overrides)
        is_branch = bool(literal.get("resume_from"))
        composed = self._compose_child(saved, overrides, is_branch)
        if not is_branch:
            self._keep_settings(composed, saved, overrides)
        return composed

    def _config_of(self, parent: RunFolder) -> Values:
        """Return a run's config, or for an export the default one with all that it records."""
        if parent.record():
            if self.schema.missing_keys(parent.config()):
                raise UserError(
                    f"{parent.config_file} is not a complete config for this command.",
                    "Use a parent that was trained by the same command.",
                )
            return self._read_saved(parent.config_file)
        groups, recorded = rules_of(self.schema).exported_keys(parent.path)
        if not recorded:
            return {}
        config = self._resolved(self._from_yaml(groups))
        defaults = dotted(config)
        for key, value in recorded.items():
            assign(config, key, value)
        for key in defaults.keys() & self.schema.missing_keys(config):
            assign(config, key, defaults[key])
        return config

    def _keep_settings(self, composed: Values, parent: Values, overrides: list[str]) -> None:
        """Keep a group's defaults from changing how the parent's weights are used."""
        chosen = set(map(key_of, overrides))
        chosen |= {f"{group}.name" for group in chosen}
        if "recipe" in chosen:
            groups = [o for o in overrides if key_of(o) in self.groups()]
            ours, plain = (
                dotted(self._resolved(self._from_yaml(given)))
                for given in (groups, [o for o in groups if key_of(o) != "recipe"])
            )
            chosen |= {key for key, value in ours.items() if plain.get(key) != value}
        kept = kept_settings(parent, self._resolved(composed), chosen, self.schema)
        self._require_trusted(kept, set())
        for key, value in kept.items():
            assign(composed, key, _escaped(value))

    def _compose_child(self, saved: Values, overrides: list[str], is_branch: bool) -> Values:
        if any(key_of(override) in RECIPES for override in overrides):
            return self._from_yaml(overrides)
        groups = {key_of(o): o for o in overrides if key_of(o) in self.groups()}
        keys = [o for o in overrides if key_of(o) not in groups]
        before = {
            group: f"{group}={name}" for group, name in choices_of(saved, self.groups()).items()
        }
        ours, usual = (
            self.schema.with_defaults(self._from_yaml(list(given.values())))
            for given in (before | groups, before)
        )
        kept = {key: value for key, value in saved.items() if key not in groups}
        self._require_trusted(kept, set(map(key_of, keys)))
        return self._from_values(inherited(_escaped(saved), ours, usual, groups, is_branch), keys)

    def _read_saved(self, path: Path, to_train: bool = False) -> Values:
        read = stored.read_config(path, self._marked(Mark.TEXT) | self._marked(Mark.PATH), to_train)
        saved = dict(read)
        if missing := self.schema.missing_keys(saved):
            raise lacks_key(read, missing[0])
        # Before Hydra sees them: it would act on `defaults` and `hydra`, and import what they name.
        if unused := self.schema.unknown_keys(saved) + sorted(saved.keys() & {"defaults", "hydra"}):
            fix = nearest(unused[0], self.schema.known_keys(saved))
            raise UserError(f"{path} has the unknown key {unused[0]}.", fix)
        return saved

    def _compose_saved(self, path: Path, overrides: list[str]) -> Values:
        saved = self._read_saved(path, to_train=True)
        # A saved config is resolved, so nothing in it follows a change to another key.
        sources = {"data.context", "trainer.max_steps"} if "schedule" in saved else set()
        keys = set(map(key_of, overrides))
        for key in keys:
            if key in self.groups():
                raise UserError(f"{key}= cannot be chosen with --config.", "Override single keys.")
            if key in sources and "schedule.horizon" not in keys:
                raise UserError(
                    f"With --config, schedule.horizon is not updated when {key} changes.",
                    "Set schedule.horizon too.",
                )
        self._require_trusted(saved, keys)
        return self._from_values(_escaped(saved), overrides)

    def _from_yaml(self, overrides: list[str]) -> Values:
        if self.schema.yaml_file is None:
            return self._from_values({}, overrides)
        return self._from_config(Path(self.schema.yaml_file).stem, overrides)

    def _from_values(self, values: Values, overrides: list[str]) -> Values:
        ConfigStore.instance().store("values", values)
        return self._from_config("values", overrides)

    def _from_config(self, name: str, overrides: list[str]) -> Values:
        composed = hydra.compose(name, [*self._search_path(), *overrides])
        return cast(Values, OmegaConf.to_container(composed))

    def _resolved(self, composed: Values) -> Values:
        """The defaults go in first, so that an interpolation can name them."""
        complete = OmegaConf.create(self.schema.with_defaults(composed))
        return cast(Values, OmegaConf.to_container(complete, resolve=True, throw_on_missing=True))

    def _require_trusted(self, saved: Values, overridden: set[str]) -> None:
        self._search_path()
        for folder in self.schema.folders():
            trust_folder(folder)
        imported = self._marked(Mark.IMPORTED)
        for key, name in dotted(saved).items():
            if key not in overridden and (key in imported or key.endswith("._target_")):
                require_trusted(key, name)

    def _search_path(self) -> list[str]:
        """Return the override that adds the common groups, and then the user's."""
        folders = self.schema.folders()[1:]
        if self.config_dir is not None:
            folder = Path(self.config_dir).expanduser().absolute()
            if not folder.is_dir():
                raise UserError(f"--config-dir {self.config_dir} is not a folder.")
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
            trust_folder(folder)
            folders.append(folder)
        quoted = (QuotedString(f"file://{each}", Quote.single).with_quotes() for each in folders)
        return [f"hydra.searchpath=[{','.join(quoted)}]"]

    @contextmanager
    def _hydra(self, overrides: list[str]) -> Iterator[None]:
        try:
            with hydra.initialize_config_dir(str(self.schema.folders()[0]), version_base="1.3"):
                yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(*self._explain(error, overrides)) from None

    def _explain(self, error: Exception, overrides: list[str]) -> tuple[str, str]:
        text = str(error)
        if isinstance(error, MissingConfigException) and error.options:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            return (
                f"There is no {group} named {option}.",
                f"Choose from: {', '.join(self.groups().get(group, error.options))}.",
            )
        if isinstance(error, OverrideParseException):
            quoted = """'key=["a=1","b=2"]'"""
            return (
                f"`{error.override}` cannot be read.",
                f"Write key=value, and lists as [1,2]. Quote items that hold =, as in {quoted}.",
            )
        if found := re.search(r"Ambiguous value for argument '(.*)'|Sweep parameters '(.*)'", text):
            return f"{found[1] or found[2]} has several values.", "Add -m to sweep over them."
        if found := re.search(r"In '(.*?)': Could not override '(.*?)'", text):
            return (
                f"{found[1]}.yaml chooses a {found[2]}, and this command has no such group.",
                f"Its groups are: {', '.join(self.groups())}.",
            )
        found = re.search(r"Could not override '(.*?)'", text)
        if found and found[1] in map(key_of, overrides):
            # The keys that exist depend on the groups that were chosen.
            groups = [o for o in overrides if o.partition("=")[0] in self.groups()]
            others = [group for group in groups if key_of(group) != found[1]]
            raise unknown_key(self.schema, found[1], self.compose(others)) from None
        return f"The config cannot be composed: {parse_fault(error)}.", "See --help."


def _escaped(value: Any) -> Any:
    """Keep OmegaConf from reading `${...}` in a resolved config's text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if value == MISSING:  # OmegaConf has no escape for it, so it is put together from pieces
        return "?${oc.select:no_such_key,''}??"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
