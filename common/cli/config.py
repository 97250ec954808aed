"""From a command's overrides to a plain, resolved config."""

import difflib
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from common.cli.defaults import earlier_values, version_of
from common.cli.keys import CONFIGS, dotted, missing_keys, unused_keys
from common.errors import UserError
from common.files import parse_fault
from common.plugins import require_trusted, trust_folder
from common.run_folder import RunFolder
from common.saved_config import PATH_KEYS, TEXT_KEYS, lacks_key, read_config

# With `_target_`, the keys whose value may be an import path.
IMPORT_KEYS = ("model.mixer", "schedule.name")


@dataclass(frozen=True)
class Composer:
    """Composes the config `name`.

    Args:
        config_dir: a folder with further YAML files for the groups, and the modules they name.
        saved: a run's `config.yaml`, to start from in place of `name`.
    """

    name: str
    config_dir: str | None = None
    saved: str | None = None

    def compose(self, arguments: Sequence[str] = ()) -> dict[str, Any]:
        literal, overrides = _split_literal(arguments)
        with self._hydra(overrides):
            composed = self._compose(overrides)
            config = _resolved(composed)
        for key, value in literal.items():
            *parents, leaf = key.split(".")
            node = config.get(parents[0], {}) if parents else config
            if leaf not in node:
                raise UserError(*_no_such_key(key, config))
            node[leaf] = value
        for key in unused_keys(self.name, config):
            # A key of the user's own is in use if another is interpolated from it.
            if f"${{{key}}}" not in str(OmegaConf.to_container(composed)):
                _refuse_unused(key, config)
        if self.saved is None and (version := version_of(config)):
            for key, value in earlier_values(config, set(map(key_of, arguments)), version).items():
                section, leaf = key.split(".")
                config[section][leaf] = value
        return config

    def sweep(self, arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
        """Return each job's name, made of its swept keys, and its arguments."""
        _, overrides = _split_literal(arguments)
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
        with self._hydra([]):
            config = hydra.compose(self.name, self._search_path(), return_hydra_config=True)
            loader = GlobalHydra.instance().config_loader()
            names = [
                g for g in config.hydra.runtime.choices if not g.startswith(("hydra", "tuned"))
            ]
            folder = Path(self.config_dir or CONFIGS)
            return {
                name: sorted(
                    {
                        *loader.get_group_options(name),
                        *(p.stem for p in folder.glob(f"{name}/*.yaml")),
                    }
                )
                for name in sorted(names)
            }

    def _compose(self, overrides: list[str]) -> DictConfig:
        if deleted := [override for override in overrides if override.startswith("~")]:
            raise UserError(f"`{deleted[0]}` would delete a key.", "Give it a value instead.")
        for key in map(key_of, overrides):
            if re.match(r"hydra[./](?!searchpath)", key):
                raise UserError(f"{key} has no effect here.", "Leave it out; out= sets the folder.")
        if self.saved is not None:
            return self._compose_saved(Path(self.saved).expanduser(), overrides)
        return hydra.compose(self.name, [*self._search_path(), *overrides])

    def _compose_saved(self, path: Path, overrides: list[str]) -> DictConfig:
        saved = {"dry_run": False} | read_config(path)  # which older runs lack
        if missing := missing_keys(self.name, saved):
            raise lacks_key(path, missing[0])
        # Before Hydra sees them: it would act on `defaults` and `hydra`, and import what they name.
        if unused := unused_keys(self.name, saved):
            raise UserError(f"{path} has the unknown key {unused[0]}.", _guess(unused[0], saved))
        # A saved config is resolved, so nothing in it follows a change to another key.
        sources = {"data.context", "trainer.max_steps"} if "schedule" in saved else set()
        keys = set(map(key_of, overrides))
        for key in keys:
            if (CONFIGS / key).is_dir():
                raise UserError(f"{key}= cannot be chosen with --config.", "Override single keys.")
            if key in sources and "schedule.horizon" not in keys:
                raise UserError(
                    f"With --config, schedule.horizon does not follow {key}.", "Give it as well."
                )
        search_path = self._search_path()
        trust_folder(CONFIGS)
        for key, name in dotted(saved).items():
            if key not in keys and (key in IMPORT_KEYS or key.endswith("._target_")):
                require_trusted(key, name)
        ConfigStore.instance().store("saved", _escaped(saved))
        return hydra.compose("saved", [*search_path, *overrides])

    def _search_path(self) -> list[str]:
        if self.config_dir is None:
            return []
        folder = Path(self.config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise UserError(f"--config-dir {self.config_dir} is not a folder.")
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        trust_folder(folder)
        return [
            f"hydra.searchpath=[{QuotedString(f'file://{folder}', Quote.single).with_quotes()}]"
        ]

    @contextmanager
    def _hydra(self, overrides: list[str]) -> Iterator[None]:
        try:
            with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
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
                f"Choose from: {', '.join(error.options)}.",
            )
        if isinstance(error, OverrideParseException):
            return f"`{error.override}` cannot be read.", "Write key=value, and lists as [1,2]."
        if found := re.search(r"Ambiguous value for argument '(.*)'|Sweep parameters '(.*)'", text):
            return f"{found[1] or found[2]} has several values.", "Add -m to sweep over them."
        if found := re.search(r"Could not override '(.*?)'", text):
            # The keys that exist depend on the groups that were chosen.
            groups = [o for o in overrides if (CONFIGS / o.partition("=")[0]).is_dir()]
            others = [group for group in groups if not group.startswith(f"{found[1]}=")]
            return _no_such_key(found[1], self.compose(others))
        return f"The config cannot be composed: {parse_fault(error)}.", "See --help."


def is_for_launcher(argument: str) -> bool:
    return argument.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")


def _resolved(composed: DictConfig) -> dict[str, Any]:
    config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    return config


def _split_literal(arguments: Sequence[str]) -> tuple[dict[str, str | None], list[str]]:
    literal: dict[str, str | None] = {}
    overrides = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        key = key.lstrip("+")
        if equals and key in TEXT_KEYS:
            literal[key] = value
        elif equals and key in PATH_KEYS:
            if not value:
                raise UserError(f"{key}= is empty.", "Give it a value, or leave it out.")
            optional = key in ("data.validation_path", "data.cache_dir", "eval.data_dir")
            literal[key] = None if optional and value == "null" else value
        else:
            overrides.append(argument)
    return literal, overrides


def _refuse_unused(key: str, config: dict[str, Any]) -> None:
    """A run that was begun with such a key keeps its command."""
    run = RunFolder(config["out"]) if "checkpoint" in config and config.get("out") else None
    if run is None or not run.record() or key not in dotted(run.config()):
        raise UserError(*_no_such_key(key, config))
    print(f"{key} is ignored: there is no such key.", file=sys.stderr)


def _no_such_key(key: str, config: dict[str, Any]) -> tuple[str, str]:
    if key == "data.path" and "tokenizer" in config:
        return "This kind of data takes no data.path.", "Add data=local or data=fineweb."
    if key == "data.path" and "data.haystack" in dotted(config):
        return (
            "This command generates its examples, and takes no data.path.",
            "To hide their needles in your own text, give it as data.haystack=.",
        )
    return f"There is no key {key}.", _guess(key, config)


def _guess(key: str, config: dict[str, Any]) -> str:
    others = [
        other for other in (*config, *dotted(config)) if not f"{key}.".startswith(f"{other}.")
    ]
    close = difflib.get_close_matches(key, others, 1)
    return "".join(f"Did you mean {other}? " for other in close) + "Add --cfg job to see the keys."


def _escaped(value: Any) -> Any:
    """Keep OmegaConf from reading `${...}` in a resolved config's text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
