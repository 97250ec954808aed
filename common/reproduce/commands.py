"""`reproduce` and `report`."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from common.cli.arguments import is_setting, key_of
from common.cli.jobs import Job, Launcher
from common.config.evaluation import EvalConfig
from common.config.verbs import ReportConfig, ReproduceConfig, Scale
from common.errors import RunFailedError, UserError
from common.report.writing import write_report
from common.reproduce.dry_run import list_jobs
from common.reproduce.manifest import exhibits_of, note_targets, require_same_scale
from common.reproduce.plan import Paper, Plan
from common.reproduce.tuning import UNKNOWN
from common.runs import upgrade
from common.runs.failures import read_failures
from common.tasks.benchmarks import BENCHMARKS, load_rows


def report(
    paper: Paper, config: ReportConfig, arguments: Sequence[str], launcher: Launcher
) -> list[Path]:
    folders = [argument for argument in arguments if not is_setting(argument)]
    if len(folders) != 1:
        example = f"Run `{paper.program} report runs/a [best_over=optimizer.lr]`."
        raise UserError("A report takes one folder.", example)
    return [_write_report(paper, Path(folders[0]).expanduser(), config.best_over)]


def _write_report(paper: Paper, root: Path, best_over: str | None = None) -> Path:
    print(write_report(root, partial(exhibits_of, paper, root), best_over, paper.wording))
    return root / "report"


def reproduce(
    paper: Paper, config: ReproduceConfig, arguments: Sequence[str], launcher: Launcher
) -> list[Path]:
    out = Path(config.out or f"runs/{paper.program}-{config.scale}").expanduser()
    settings = list(filter(is_setting, arguments))
    overrides = [setting for setting in settings if config.passes_on(key_of(setting))]
    targets = _chosen_targets(paper, [name for name in arguments if name not in settings])

    def planned(keys: Scale = config.papers_keys) -> Plan[Scale]:
        plan = Plan(paper, out, config.scale, keys, overrides)
        for target in targets:
            (paper.targets | paper.studies)[target](plan)
        return plan

    plan = planned()
    jobs = list(plan.jobs.values())
    if config.dry_run:
        print(list_jobs(paper, jobs, launcher, config))
        if plan.waiting:
            print(f"A run named lr{UNKNOWN} gets the learning rate that its tuning runs choose.")
        return []
    require_same_scale(plan, planned, given=set(map(key_of, settings)))
    launcher.check(jobs)
    _require_benchmarks(jobs, launcher)
    note_targets(plan, targets, overrides)
    try:
        jobs = _run_in_rounds(plan, planned, launcher, config.inline)
    except (UserError, RunFailedError):
        _write_report(paper, out)
        raise
    _write_report(paper, out)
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
            if (successor := upgrade.STUDY_NAMES.get(name)) in choices:
                raise UserError(cause, f"It is now {successor}.")
            raise UserError(cause, f"Choose from: {', '.join(filter(choices.get, choices))}.")
    return list(dict.fromkeys(target for name in names for target in choices[name]))


def _require_benchmarks(jobs: list[Job], launcher: Launcher) -> None:
    """Refuse now what would otherwise fail after hours of training."""
    needed: dict[str, tuple[str | None, str]] = {}
    for config in map(launcher.config, jobs):
        if isinstance(config, EvalConfig):
            where = config.eval.data_dir, config.eval.stand_ins
            needed |= {task: where for task in config.eval.tasks if task in BENCHMARKS}
    absent = [task for task, at in needed.items() if "stand_in" in load_rows(task, *at).settings]
    if absent:
        print(f"Generated rows stand in for: {', '.join(absent)}.", file=sys.stderr)
