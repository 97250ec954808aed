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

from common.errors import UserError, first_line
from common.files import read_yaml

# A wheel holds a copy of configs/ in this package; a checkout has it at the top.
_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# Free text and paths, which Hydra's grammar would refuse, sweep or interpolate.
TEXT_KEYS = ("prompt", "question", "prefix", "method.query_prefix", "method.passage_prefix")
PATH_KEYS = (
    *("out", "run", "context", "memory_file", "tokenizer.name", "backbone.name", "data.haystack"),
    *("method.encoder", "hf", "eval.data_dir"),
    *("data.path", "data.validation_path", "data.cache_dir", "data.column"),
)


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
            config = self._compose(overrides)
        for key, value in literal.items():
            *parents, leaf = key.split(".")
            node = config.get(parents[0], {}) if parents else config
            if leaf not in node:
                raise UserError(*_no_such_key(key, config))
            node[leaf] = value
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

    def _compose(self, overrides: list[str]) -> dict[str, Any]:
        if deleted := [override for override in overrides if override.startswith("~")]:
            raise UserError(f"`{deleted[0]}` would delete a key.", "Give it a value instead.")
        if self.saved is not None:
            return self._compose_saved(Path(self.saved).expanduser(), overrides)
        return _resolved(hydra.compose(self.name, [*self._search_path(), *overrides]))

    def _compose_saved(self, path: Path, overrides: list[str]) -> dict[str, Any]:
        saved = {"dry_run": False} | read_yaml(path)  # which older runs lack
        if missing := _resolved(hydra.compose(self.name)).keys() - saved.keys():
            raise UserError(f"{path} lacks the key {min(missing)}.", "Give a run's config.yaml.")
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
        ConfigStore.instance().store("saved", _escaped(saved))
        return _resolved(hydra.compose("saved", [*self._search_path(), *overrides]))

    def _search_path(self) -> list[str]:
        if self.config_dir is None:
            return []
        folder = Path(self.config_dir).expanduser().absolute()
        if not folder.is_dir():
            raise UserError(f"--config-dir {self.config_dir} is not a folder.")
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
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
        return f"The config cannot be composed: {first_line(error)}.", "See --help."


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


def _no_such_key(key: str, config: dict[str, Any]) -> tuple[str, str]:
    keys = [
        *config,
        *(f"{g}.{k}" for g, node in config.items() if isinstance(node, dict) for k in node),
    ]
    if key == "data.path":
        return "This kind of data takes no data.path.", "Add data=local or data=fineweb."
    guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(key, keys, 1))
    return f"There is no key {key}.", f"{guess}Add --cfg job to see the keys."


def _escaped(value: Any) -> Any:
    """Keep OmegaConf from reading `${...}` in a resolved config's text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
