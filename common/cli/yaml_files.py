"""Composing a subcommand's YAML files with Hydra, and explaining Hydra's errors."""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from common.base import plugins
from common.base.files import parse_fault
from common.cli.arguments import key_of
from common.cli.literal import literal_keys
from common.cli.reference import nearest, unknown_key
from common.config.catalog import options_in
from common.config.command import CommandConfig
from common.config.fields import Mark
from common.config.key import declared_name
from common.config.values import Values, dotted, lacks_key
from common.errors import UserError
from common.runs import stored


class YamlFiles:
    """The YAML files that a subcommand sees: its program's, the common ones and the user's.

    Args:
        config_dir: the user's folder. The modules in it become importable.
    """

    def __init__(self, schema: type[CommandConfig], config_dir: str | None = None) -> None:
        self.schema = schema
        self.folders = schema.folders()
        self.groups = schema.groups()
        self._declared = {key.name for key in schema.all_keys()} - self.groups.keys()
        self._by_groups = _shipped(schema.yaml_file, *self.folders)
        if config_dir is not None:
            self._by_groups = {}  # a user may edit these files between two calls
            self._add_folder(config_dir)

    def _add_folder(self, config_dir: str) -> None:
        folder = Path(config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise UserError(f"--config-dir {config_dir} is not a folder.")
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        plugins.trust_folder(folder)
        self.folders.append(folder)
        for group, options in self.groups.items():
            self.groups[group] = sorted({*options, *options_in(folder, group)})

    def compose(self, overrides: Sequence[str], start: Values | None = None) -> Values:
        """Return the unresolved keys of the chosen groups, or of `start`, with the overrides."""
        groups = tuple(each for each in overrides if each.partition("=")[0] in self.groups)
        others = [each for each in overrides if each not in groups]
        # Hydra takes a tenth of a second, and a sweep's jobs mostly differ in plain values alone.
        are_declared = all(each.partition("=")[0] in self._declared for each in others)
        if are_declared and (start is None or not groups):
            composed = deepcopy(self._of_groups(groups) if start is None else start)
            if all(self._set_plain(composed, each) for each in others):
                return composed
        return self._with_hydra(overrides, start)

    def _of_groups(self, groups: tuple[str, ...]) -> Values:
        if groups not in self._by_groups:
            self._by_groups[groups] = self._with_hydra(groups)
        return self._by_groups[groups]

    def _set_plain(self, composed: Values, override: str) -> bool:
        """Apply an override, unless it sweeps or concerns a whole section. Say whether it did."""
        *sections, name = override.partition("=")[0].split(".")
        for section in sections:
            if not isinstance(composed := composed.setdefault(section, {}), dict):
                return False
        with self._explaining():
            parsed = _parsed(override)
        value = parsed.value()
        if parsed.is_sweep_override() or dict in (type(value), type(composed.get(name))):
            return False
        composed[name] = deepcopy(value)
        return True

    def _with_hydra(self, overrides: Sequence[str], start: Values | None = None) -> Values:
        if start is None and self.schema.yaml_file:
            name = Path(self.schema.yaml_file).stem
        else:
            ConfigStore.instance().store(name := "start", start or {})
        # A key with a default has no line in the YAML, so Hydra would ask for a `+`.
        added = [
            f"++{each}" if declared_name(each.partition("=")[0]) in self._declared else each
            for each in overrides
        ]
        own, *others = self.folders
        paths = ",".join(QuotedString(f"file://{x}", Quote.single).with_quotes() for x in others)
        with self._explaining(overrides, start):
            with hydra.initialize_config_dir(str(own), version_base="1.3"):
                composed = hydra.compose(name, [f"hydra.searchpath=[{paths}]", *added])
            return cast(Values, OmegaConf.to_container(composed))

    def resolve(self, composed: Values) -> Values:
        """Add the fields' defaults, and then resolve interpolations, which may name them."""
        with self._explaining():
            complete = OmegaConf.create(self.schema.with_defaults(composed))
            resolved = OmegaConf.to_container(complete, resolve=True, throw_on_missing=True)
        return cast(Values, resolved)

    def swept(self, override: str) -> list[str] | None:
        """Return an override for each value that `override` sweeps over, if it is a sweep."""
        with self._explaining():
            parsed = _parsed(override)
            if not parsed.is_sweep_override():
                return None
            values = dict.fromkeys(parsed.sweep_string_iterator())
        return [f"{parsed.get_key_element()}={value}" for value in values]

    def read_saved(self, path: Path, to_train: bool = False) -> Values:
        """Return the keys of a run's `config.yaml`, with the defaults of those that it lacks."""
        saved = stored.read_config(path, literal_keys(self.schema), to_train)
        # Before Hydra sees them: it would act on `defaults` and `hydra`, and import what they name.
        unknown = self.schema.unknown_keys(saved) + sorted(saved.keys() & {"defaults", "hydra"})
        if missing := self.schema.missing_keys(saved):
            raise lacks_key(path, missing[0])
        if unknown:
            fix = nearest(unknown[0], self.schema.known_keys(saved))
            raise UserError(f"{path} has the unknown key {unknown[0]}.", fix)
        return self.schema.with_defaults(saved)

    def require_trusted(self, saved: Values, overridden: Collection[str] = ()) -> None:
        """Refuse saved keys that name a module for which the user has not asked."""
        for folder in self.folders:
            plugins.trust_folder(folder)
        imported = self.schema.marked(Mark.IMPORTED)
        for key, name in dotted(saved).items():
            if key not in overridden and (key in imported or key.endswith("._target_")):
                plugins.require_trusted(key, name)

    @contextmanager
    def _explaining(
        self, overrides: Sequence[str] = (), start: Values | None = None
    ) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise self._explain(error, overrides, start) from None

    def _explain(
        self, error: Exception, overrides: Sequence[str], start: Values | None
    ) -> UserError:
        text = str(error)
        if isinstance(error, MissingConfigException) and error.options:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            return UserError(
                f"There is no {group} named {option}.",
                f"Choose from: {', '.join(self.groups.get(group, error.options))}.",
            )
        if isinstance(error, OverrideParseException):
            quoted = """'key=["a=1","b=2"]'"""
            return UserError(
                f"`{error.override.removeprefix('++')}` cannot be read.",
                f"Write key=value, and lists as [1,2]. Quote items that hold =, as in {quoted}.",
            )
        if found := re.search(r"Ambiguous value for argument '(.*)'|Sweep parameters '(.*)'", text):
            override = (found[1] or found[2]).removeprefix("++")
            return UserError(f"{override} has several values.", "Add -m to sweep over them.")
        if found := re.search(r"In '(.*?)': Could not override '(.*?)'", text):
            return UserError(
                f"{found[1]}.yaml chooses a {found[2]}, and this command has no such group.",
                f"Its groups are: {', '.join(self.groups)}.",
            )
        found = re.search(r"Could not override '(.*?)'", text)
        if found and found[1] in map(key_of, overrides):
            # The keys that exist depend on the groups that were chosen.
            others = self.groups.keys() - {found[1]}
            groups = [override for override in overrides if override.partition("=")[0] in others]
            return unknown_key(self.schema, found[1], self.compose(groups, start))
        return UserError(f"The config cannot be composed: {parse_fault(error)}.", "See --help.")


@cache
def _shipped(*files: str | Path | None) -> dict[tuple[str, ...], Values]:
    """What has been composed from these files of ours, by the chosen groups."""
    return {}


@lru_cache(maxsize=1024)
def _parsed(override: str) -> Override:
    return OverridesParser.create().parse_overrides([override])[0]


def escaped(value: Any) -> Any:
    """Keep OmegaConf from reading `${...}` in text that is already resolved."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if value == MISSING:  # OmegaConf has no escape for it, so it is put together from pieces
        return "?${oc.select:no_such_key,''}??"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
