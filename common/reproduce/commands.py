"""`reproduce`, and the report of its folder."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from common.cli.arguments import key_of
from common.cli.jobs import Job, Launcher
from common.config.evaluation import EvalConfig
from common.config.verbs import ReportConfig, ReproduceConfig, Scale
from common.errors import RunFailedError, UserError
from common.report.writing import write_report
from common.reproduce.dry_run import list_jobs
from common.reproduce.manifest import (
    exhibits_of,
    has_begun,
    note_targets,
    require_same_scale,
    stored_choice,
)
from common.reproduce.plan import Paper, Plan
from common.reproduce.request import Reproduction
from common.reproduce.tuning import UNKNOWN
from common.runs.failures import read_failures
from common.tasks.benchmarks import BENCHMARKS, load_rows


def report(paper: Paper, root: Path, config: ReportConfig) -> None:
    choice = stored_choice(root) if has_begun(root) else None
    remark = choice.describe(paper.program) if choice else ""
    print(write_report(root, partial(exhibits_of, paper, root), config, paper.wording, remark))


def reproduce(
    paper: Paper, config: ReproduceConfig, arguments: Sequence[str], launcher: Launcher
) -> list[Path]:
    request = Reproduction(paper, config, arguments, launcher)
    plan, out = request.plan(), request.out
    jobs = list(plan.jobs.values())
    if config.dry_run:
        print(list_jobs(jobs, request.costs))
        if plan.waiting:
            print(f"A run named lr{UNKNOWN} gets the learning rate that its tuning runs choose.")
        request.print_choice()
        return []
    require_same_scale(plan, request.plan, given=set(map(key_of, request.settings)))
    launcher.check(jobs)
    _require_benchmarks(jobs, launcher)
    request.print_choice()
    note_targets(plan, request.targets, request.overrides, request.choice)
    try:
        jobs = _run_in_rounds(plan, request.plan, launcher, config.inline)
    except (UserError, RunFailedError):
        report(paper, out, ReportConfig.parse({}))
        raise
    report(paper, out, ReportConfig.parse({}))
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
