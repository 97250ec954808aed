"""`reproduce` and `report`."""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import yaml

from common.cli.arguments import is_setting, key_of
from common.cli.config import Composer
from common.cli.jobs import Job, Launcher
from common.config.evaluation import EvalConfig
from common.config.training import TrainingConfig
from common.config.verbs import ReportConfig, ReproduceConfig, Scale
from common.errors import RunFailedError, UserError
from common.report.writing import write_report
from common.reproduce.dry_run import list_jobs
from common.reproduce.manifest import exhibits_of, keep_defaults, note_targets
from common.reproduce.plan import Paper, Plan
from common.reproduce.tuning import UNKNOWN
from common.runs.failures import read_failures
from common.runs.folder import RunFolder
from common.tasks.benchmarks import BENCHMARKS, load_rows


def report(
    paper: Paper, arguments: list[str], launcher: Launcher, show_config: bool = False
) -> list[Path]:
    keys = list(filter(is_setting, arguments))
    folders = [argument for argument in arguments if argument not in keys]
    example = f"Run `{launcher.program} report runs/a [best_over=optimizer.lr]`."
    if len(folders) != 1 and (folders or not show_config):
        raise UserError("A report takes one folder.", example)
    if any(key_of(key) == "best_over" and not re.fullmatch(r".*=[\w.]+", key) for key in keys):
        raise UserError("best_over takes one config key.", example)
    config = Composer(ReportConfig, launcher.config_dir).compose(keys)
    if show_config:
        print(yaml.safe_dump(config), end="")
        return []
    root, key = Path(folders[0]).expanduser(), ReportConfig.parse(config).best_over
    exhibits = partial(exhibits_of, paper, root, launcher.program)
    print(write_report(root, exhibits, key, paper.wording))
    return [root / "report"]


def reproduce(
    paper: Paper, arguments: list[str], launcher: Launcher, show_config: bool
) -> list[Path]:
    program, offered = launcher.program, paper.targets | paper.studies
    composer = Composer(launcher.verbs["reproduce"].config, launcher.config_dir)
    settings = [argument for argument in arguments if "=" in argument]
    overrides = [argument for argument in settings if composer.schema.passes_on(key_of(argument))]
    values = composer.compose([argument for argument in settings if argument not in overrides])
    config = ReproduceConfig.view(values)
    out = Path(config.out or f"runs/{program}-{config.scale}").expanduser()
    if kept := keep_defaults(values, set(map(key_of, settings)), out, program):
        print(f"{out} keeps the earlier defaults of: {', '.join(kept)}.", file=sys.stderr)
    config = ReproduceConfig.view(composer.schema.parse(values))
    if show_config:
        shown = config.given_only(*(key for key in composer.schema.model_fields if key in values))
        shown[program] = config.papers_keys.model_dump()  # with the keys that have no YAML line
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
        return []
    targets = _chosen_targets(paper, [argument for argument in arguments if "=" not in argument])

    def planned() -> Plan[Scale]:
        plan: Plan[Scale] = Plan(
            paper, out, config.scale, config.papers_keys.model_dump(), overrides
        )
        for target in targets:
            offered[target](plan)
        return plan

    plan = planned()
    jobs = list(plan.jobs.values())
    if config.dry_run:
        print(list_jobs(paper, jobs, launcher, config))
        if plan.waiting:
            print(f"A run named lr{UNKNOWN} gets the learning rate that its tuning runs choose.")
        return []
    _require_inputs(jobs, launcher)
    note_targets(out, program, plan, targets, overrides)
    try:
        jobs = _run_in_rounds(plan, planned, launcher, config.inline)
    except (UserError, RunFailedError):
        report(paper, [str(out)], launcher)
        raise
    report(paper, [str(out)], launcher)
    return launcher.folders(jobs)


def _run_in_rounds(
    plan: Plan[Scale], planned: Callable[[], Plan[Scale]], launcher: Launcher, inline: bool
) -> list[Job]:
    """Run what is ready, and plan again with its results, until nothing is new. Return the jobs."""
    tried: dict[str, Job] = {}
    errors = []
    while jobs := [job for job in plan.ready() if job.name not in tried]:
        tried |= {job.name: job for job in jobs}
        error = None
        try:
            launcher.run(jobs, plan.out, inline)
        except (UserError, RunFailedError) as caught:
            error = caught
        plan = planned() if plan.waiting else plan
        failed = read_failures(plan.out).keys() & {job.name for job in jobs} if error else set()
        if error and not (failed and failed <= plan.settled):
            errors.append(error)
    if errors:
        kinds = {type(error) for error in errors}
        raise (UserError if kinds == {UserError} else RunFailedError)("\n".join(map(str, errors)))
    if plan.waiting:
        raise RunFailedError(
            f"Every learning rate diverged for {min(plan.waiting)}. Try lower ones."
        )
    return list(tried.values())


def _chosen_targets(paper: Paper, names: list[str]) -> list[str]:
    choices = {name: [name] for name in paper.targets} | {"all": list(paper.targets)}
    together = [name for name in paper.studies if name not in paper.by_name_only]
    choices |= {name: [name] for name in paper.studies} | {"studies": together}
    for name in names or [""]:
        if not choices.get(name):
            cause = f"There is no target named {name}." if name else "No target is given."
            raise UserError(cause, f"Choose from: {', '.join(filter(choices.get, choices))}.")
    return list(dict.fromkeys(target for name in names for target in choices[name]))


def _require_inputs(jobs: list[Job], launcher: Launcher) -> None:
    """Refuse now what would otherwise fail after hours of training."""
    needed: dict[str, tuple[str | None, str]] = {}
    for config in map(launcher.checked, jobs):
        if config.trains:
            RunFolder(TrainingConfig.view(config).out).require_same_run(config.given())
        elif isinstance(config, EvalConfig):
            where = config.eval.data_dir, config.eval.stand_ins
            needed |= {task: where for task in config.eval.tasks if task in BENCHMARKS}
    absent = [task for task, at in needed.items() if "stand_in" in load_rows(task, *at).settings]
    if absent:
        print(f"Generated rows stand in for: {', '.join(absent)}.", file=sys.stderr)
