"""A program with subcommands. It parses the arguments and returns the exit status."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from common.base.atomic import NO_ROOM, error_number, writing
from common.base.files import rereadable
from common.base.terminal import show
from common.cli.arguments import is_for_launcher, is_setting, key_of
from common.cli.config import Composer
from common.cli.folders import jobs_below
from common.cli.jobs import Job, Launcher
from common.cli.reference import keys_help, nearest, no_such_key
from common.cli.sweeps import expand
from common.cli.verb import Verb
from common.cli.worker import STOPPED, tell_parent
from common.cli.yaml_files import YamlFiles
from common.config.evaluation import EvalConfig
from common.config.key import declared_name
from common.config.training import TrainingConfig
from common.errors import RunFailedError, RunStoppedError, UserError
from common.runs.stored import config_text

OPTIONS = """\
  -m, --multirun    sweep over comma-separated values; each job goes to out/<its swept keys>
  --cfg job         print the composed config and stop
  --config-dir DIR  also look in DIR for YAML files, and for the modules that they name
  --config FILE     start from a run's config.yaml"""


@dataclass(frozen=True)
class Program:
    name: str
    summary: str
    verbs: dict[str, Verb]

    def main(self, argv: Sequence[str] | None = None) -> int:
        try:
            self._execute(list(sys.argv[1:] if argv is None else argv), inline=False)
        except (UserError, RunFailedError) as error:
            print(f"{self.name}: error: {error}", file=sys.stderr)
            tell_parent(error)
            return 2 if isinstance(error, UserError) else 1
        except RunStoppedError as error:
            print(error, file=sys.stderr)
            return STOPPED
        except KeyboardInterrupt:
            return 130
        return 0

    def run(self, *arguments: str) -> list[Path]:
        """Run a subcommand in this process, with the arguments of the command line.

        A job on several devices gets processes of its own.

        Returns:
            The folder or file that each job wrote, such as its run.

        Raises:
            UserError: the input is wrong.
            RunFailedError: a run failed. The other jobs of its sweep have run.
            RunStoppedError: a signal stopped a run, and the same call resumes it.
        """
        return self._execute(list(map(str, arguments)), inline=True)

    def _execute(self, argv: list[str], inline: bool) -> list[Path]:
        options = _parse(argv)
        with _full_disk(), ExitStack() as stack:
            if options.config and options.multirun:  # each job reads it, and it may be a pipe
                saved = stack.enter_context(rereadable(Path(options.config).expanduser()))
                options.config = str(saved)
            return self._run(options, inline)

    def _run(self, options: argparse.Namespace, inline: bool) -> list[Path]:
        if options.verb is None:
            show(self._help(list(self.verbs), options.config_dir))
            return []
        if options.verb not in self.verbs:
            raise UserError(
                f"There is no subcommand {options.verb}.", f"Use {', '.join(self.verbs)}."
            )
        if options.help:
            show(self._help([options.verb], options.config_dir))
            return []
        verb = self.verbs[options.verb]
        if options.multirun and not verb.sweeps:
            raise UserError(f"{options.verb} does not sweep.", "Leave out -m.")
        cluster = list(filter(is_for_launcher, options.overrides))
        arguments = [argument for argument in options.overrides if argument not in cluster]
        launcher = Launcher(
            self.name, self.verbs, options.config_dir, options.config, cluster, inline
        )
        command = Job("", options.verb, tuple(arguments))
        if verb.takes_names:
            return self._run_with_names(command, launcher, show_config=bool(options.cfg))
        jobs, out = _sweep(launcher, command) if options.multirun else ([command], None)
        if options.cfg:
            configs = (launcher.composer(job.verb).compose(job.arguments) for job in jobs)
            print("---\n".join(map(config_text, configs)), end="")
            return []
        split = [each for job in jobs for each in _for_each_run(launcher, job)]
        is_folder, jobs = split != jobs, split
        if cluster and not (options.multirun or is_folder):
            raise UserError("A launcher can only run a sweep.", "Add -m.")
        function = verb.load(in_own_process=not inline)
        if options.multirun:
            launcher.check(jobs)
        config = launcher.config(jobs[0])
        if isinstance(config, TrainingConfig) and config.dry_run:
            out = None  # a dry run lists no job, and clears no failure
        if options.multirun or is_folder or (inline and not config.is_on_one_device):
            launcher.run(jobs, out, inline=is_folder)
        else:
            function(config)
        return launcher.folders(jobs)

    def _run_with_names(self, command: Job, launcher: Launcher, show_config: bool) -> list[Path]:
        verb = self.verbs[command.verb]
        settings = list(filter(is_setting, command.arguments))
        has_names = len(settings) < len(command.arguments)
        schema = verb.with_names if has_names and verb.with_names else verb.config
        passed_on = [setting for setting in settings if schema.passes_on(key_of(setting))]
        own = [setting for setting in settings if setting not in passed_on]
        composer = Composer(schema, launcher.config_dir, launcher.saved if schema.trains else None)
        config = composer.load(own)
        if launcher.config_dir is None:
            self._require_known(passed_on)
        if show_config:
            print(config_text(composer.compose(own)), end="")
            return []
        return verb.load(in_own_process=not launcher.inline)(config, command.arguments, launcher)

    def _require_known(self, settings: list[str]) -> None:
        """Refuse a key that no subcommand has, before the slow imports."""
        schemas = [verb.config for verb in self.verbs.values()]
        known = [key.name for schema in schemas for key in schema.all_keys()]
        known += [group for schema in schemas for group in schema.groups()]
        for key in (setting.partition("=")[0] for setting in settings):
            if key[:1].isalpha() and declared_name(key.partition("@")[0]) not in known:
                raise no_such_key(key, nearest(key, known))

    def _help(self, names: list[str], config_dir: str | None) -> str:
        lines = [self.summary, "", f"usage: {self.name} SUBCOMMAND [key=value ...] [options]"]
        for name in names:
            verb = self.verbs[name]
            lines += ["", f"{name}: {verb.summary}"]
            lines += [f"  {self.name} {name} {example}".rstrip() for example in verb.examples]
            if groups := YamlFiles(verb.config, config_dir).groups:
                lines += ["", *(f"  {group}= {', '.join(o)}" for group, o in groups.items())]
        if len(names) > 1:
            lines += ["", f"`{self.name} SUBCOMMAND --help` lists a subcommand's keys."]
        elif keys := keys_help(self.verbs[names[0]].config):
            lines += ["", "keys:", *keys]
        return "\n".join([*lines, "", "options:", OPTIONS])


@contextmanager
def _full_disk() -> Iterator[None]:
    """Report a full disk clearly, even if a library's cache, a temporary file or stdout hit it."""
    try:
        yield
    except Exception as error:
        if error_number(error) not in NO_ROOM:
            raise
        with writing(getattr(error, "filename", None) or "A file"):
            raise


def _for_each_run(launcher: Launcher, job: Job) -> list[Job]:
    config = launcher.config(job)
    return (jobs_below(job, config) if isinstance(config, EvalConfig) else []) or [job]


def _sweep(launcher: Launcher, whole: Job) -> tuple[list[Job], Path | None]:
    """Return a sweep's jobs, each in `out/<its name>`, and that `out` if there is one."""
    composer = launcher.composer(whole.verb)
    swept = expand(composer, whole.arguments)
    jobs = [Job(name, whole.verb, tuple(arguments)) for name, arguments in swept.items()]
    if (out := composer.compose(jobs[0].arguments).get("out")) is None:
        return jobs, None
    folder = Path(out if "out" in map(key_of, whole.arguments) else "runs/sweep").expanduser()
    return [j._replace(arguments=(*j.arguments, f"out={folder / j.name}")) for j in jobs], folder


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
