"""A program made of verbs: arguments in, exit status out."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import yaml
from transformers.utils.logging import set_tqdm_hook

from common.cli.config import Composer
from common.cli.sweep import STOPPED, run_sweep
from common.errors import RunFailedError, RunStoppedError, UserError

OPTIONS = """\
  -m, --multirun    sweep over comma-separated values; each job goes to out/<its swept keys>
  --cfg job         print the composed config and stop
  --config-dir DIR  also look in DIR for YAML files, and for the modules that they name
  --config FILE     start from a run's config.yaml"""


@dataclass(frozen=True)
class Verb:
    """Args:
    config: the name of its YAML in configs/.
    function: `module:name` of what to call with the config. It is imported only to run.
    """

    config: str
    function: str
    summary: str
    examples: tuple[str, ...]
    sweeps: bool = False


@dataclass(frozen=True)
class Program:
    name: str
    summary: str
    verbs: dict[str, Verb]

    def main(self, argv: Sequence[str] | None = None) -> int:
        try:
            return self._run(list(sys.argv[1:] if argv is None else argv))
        except (UserError, RunFailedError) as error:
            print(f"{self.name}: error: {error}", file=sys.stderr)
            return 2 if isinstance(error, UserError) else 1
        except RunStoppedError as error:
            print(error, file=sys.stderr)
            return STOPPED
        except KeyboardInterrupt:
            return 130

    def _run(self, argv: list[str]) -> int:
        options = _parse(argv)
        if options.verb is None:
            print(self._help(list(self.verbs), options.config_dir))
            return 0
        if options.verb not in self.verbs:
            raise UserError(f"There is no verb {options.verb}.", f"Use {', '.join(self.verbs)}.")
        if options.help:
            print(self._help([options.verb], options.config_dir))
            return 0
        verb = self.verbs[options.verb]
        composer = Composer(verb.config, options.config_dir, options.config)
        if options.multirun and not verb.sweeps:
            raise UserError(f"{options.verb} does not sweep.", "Leave out -m.")
        jobs = composer.sweep(options.overrides) if options.multirun else [("", options.overrides)]
        # Composing them all first finds a typo in the last job before the first one runs.
        configs = [composer.compose(arguments) for _, arguments in jobs]
        if options.cfg:
            print(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True), end="")
            return 0
        if not options.multirun:
            # transformers draws bars for loading and saving weights, which take a moment.
            set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
            pkgutil.resolve_name(verb.function)(configs[0])
            return 0
        command = [sys.executable, "-m", self.name, options.verb]
        for flag, value in (("--config-dir", options.config_dir), ("--config", options.config)):
            command += [f"{flag}={value}"] if value else []
        out = configs[0]["out"]
        given = any(argument.lstrip("+").startswith("out=") for argument in options.overrides)
        return run_sweep(command, jobs, out if given or out is None else "runs/sweep")

    def _help(self, names: list[str], config_dir: str | None) -> str:
        lines = [self.summary, "", f"usage: {self.name} VERB [key=value ...] [options]"]
        for name in names:
            verb = self.verbs[name]
            lines += ["", f"{name}: {verb.summary}"]
            lines += [f"  {self.name} {name} {example}".rstrip() for example in verb.examples]
            if groups := Composer(verb.config, config_dir).groups():
                lines += ["", *(f"  {group}= {', '.join(o)}" for group, o in groups.items())]
        return "\n".join([*lines, "", "options:", OPTIONS])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}.", "Settings are written key=value. See --help.")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("verb", nargs="?")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("--resolve", action="store_true")  # Hydra's; --cfg always resolves
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("--config")
    return parser.parse_intermixed_args(argv)
