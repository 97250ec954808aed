"""`reproduce dry_run=true`: the list of jobs, with their estimated cost."""

import shlex
from functools import cache

from common.base.budget import describe_time, gpu_hours, rounded
from common.base.terminal import quantity
from common.cli.jobs import Job, Launcher
from common.config.estimate import Estimated
from common.config.evaluation import EvalConfig
from common.config.training import TrainingConfig
from common.report.writing import short
from common.reproduce.plan import Paper, Size
from common.reproduce.workloads import sequences_of
from common.runs.folder import RunFolder

NODE = 8  # GPUs


def list_jobs(
    paper: Paper, jobs: list[Job], launcher: Launcher, keys: Estimated | None = None
) -> str:
    keys, trainings = keys or Estimated(), {}
    recipes: dict[str, TrainingConfig] = {}  # sizing takes seconds, and no seed or rate changes it
    training_size = cache(lambda recipe: paper.size(recipes[recipe].given()))

    @cache
    def answering(recipe: str, method: str, length: int) -> float:
        if paper.answering:
            return paper.answering(recipes[recipe].given(), method, length)
        return length * training_size(recipe).flops / training_size(recipe).tokens / 3

    sizes: dict[str, Size] = {}
    lines, width = [], max(len(job.name) for job in jobs) + 2
    for job in jobs:
        config, state = launcher.checked(job), ""
        if isinstance(config, TrainingConfig) and config.trains:
            recipe = trainings[job.name] = repr(
                config.replace(seed=0, out="", optimizer={}).given()
            )
            recipes[recipe] = config
            sizes[job.name] = training_size(recipe)
            state = "done" if RunFolder(config.out).is_finished() else ""
        elif job.needs and isinstance(config, EvalConfig):
            recipe = trainings[job.needs]
            work = sequences_of(config.eval, recipes[recipe].data.context)
            flops = sum(count * answering(recipe, config.method.name, n) for count, n in work)
            sizes[job.name] = Size(sum(count * n for count, n in work), flops, 0)
        lines.append(f"{job.name:<{width}}{_columns(sizes.get(job.name), keys)}  {state}".rstrip())
        lines.append(f"    {launcher.program} {job.verb} {shlex.join(job.arguments)}")
    total = Size(*(sum(size[part] for size in sizes.values()) for part in range(3)))  # type: ignore[arg-type]
    return "\n".join(
        [
            f"{'job':<{width}}{'tokens':>9}{'FLOPs':>10}{'disk':>9}{'GPU hours':>11}",
            *lines,
            f"{quantity(len(jobs), 'job'):<{width}}{_columns(total, keys)}",
            describe_time(total.flops, NODE, keys),
            "These are estimates, and generating answers is slower than its FLOPs suggest. The "
            "token cache needs a further 2 bytes per token of the longest run.",
        ]
    )


def _columns(size: Size | None, keys: Estimated) -> str:
    if size is None:
        return f"{'-':>9}{'-':>10}{'-':>9}{'-':>11}"
    disk = f"{short(size.disk, 'KMGT')}B" if size.disk else "-"
    hours = rounded(gpu_hours(size.flops, keys))
    return f"{short(size.tokens):>9}{size.flops:>10.1e}{disk:>9}{hours:>11}"
