"""`reproduce dry_run=true`: the list of jobs, with their estimated cost."""

import shlex
from functools import cache

from common.base.terminal import quantity
from common.cli.jobs import Job, Launcher
from common.config.estimate import Estimated, rounded
from common.config.evaluation import EvalConfig
from common.config.training import TrainingConfig
from common.report.scale import short
from common.reproduce.plan import Paper, Size
from common.reproduce.workloads import sequences_of
from common.runs.folder import RunFolder

NODE = 8  # GPUs


def list_jobs(paper: Paper, jobs: list[Job], launcher: Launcher, keys: Estimated) -> str:
    # Sizing takes seconds, so it is done once per recipe: a config without its seed and rates.
    recipes: dict[str, TrainingConfig] = {}
    trainings: dict[str, str] = {}  # the recipe of each training job
    training_size = cache(lambda recipe: paper.training_size(recipes[recipe]))
    answering = cache(lambda recipe, *asked: paper.answering_flops(recipes[recipe], *asked))

    sizes: dict[str, Size] = {}
    lines, width = [], max(len(job.name) for job in jobs) + 2
    for job in jobs:
        config, state = launcher.config(job), ""
        if isinstance(config, TrainingConfig) and config.trains:
            recipe = repr(config.model_dump(exclude={"seed", "out", "optimizer"}))
            trainings[job.name] = recipe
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
    total = Size(*map(sum, zip(Size(0, 0, 0), *sizes.values(), strict=True)))
    return "\n".join(
        [
            f"{'job':<{width}}{'tokens':>9}{'FLOPs':>10}{'disk':>9}{'GPU hours':>11}",
            *lines,
            f"{quantity(len(jobs), 'job'):<{width}}{_columns(total, keys)}",
            keys.describe_time(total.flops, NODE),
            "These are estimates, and generating answers is slower than its FLOPs suggest. The "
            "token cache needs a further 2 bytes per token of the longest run.",
        ]
    )


def _columns(size: Size | None, keys: Estimated) -> str:
    if size is None:
        return f"{'-':>9}{'-':>10}{'-':>9}{'-':>11}"
    disk = f"{short(size.disk, 'KMGT')}B" if size.disk else "-"
    hours = rounded(keys.gpu_hours(size.flops))
    return f"{short(size.tokens):>9}{size.flops:>10.1e}{disk:>9}{hours:>11}"
