"""The jobs of a reproduction, with what they will take."""

import shlex

from common.cli.jobs import Job, Launcher
from common.config.evaluation import EvalConfig
from common.config.training import TrainingConfig
from common.report.writing import short
from common.reproduce.plan import Paper, Size
from common.run_folder import RunFolder


def list_jobs(paper: Paper, jobs: list[Job], launcher: Launcher) -> str:
    """An evaluation's tokens are known beforehand only where its examples are generated."""
    sizes: dict[str, Size] = {}
    by_recipe: dict[str, Size] = {}  # sizing takes seconds, and no seed changes it
    lines, width = [], max(len(job.name) for job in jobs) + 2
    for job in jobs:
        config, state = launcher.checked(job), ""
        if isinstance(config, TrainingConfig) and config.trains:
            recipe = repr(config.replace(seed=0, out="").given())
            size = by_recipe.get(recipe) or paper.size(config.given())
            sizes[job.name] = by_recipe[recipe] = size
            state = "done" if RunFolder(config.out).is_finished() else ""
        elif job.needs and isinstance(config, EvalConfig) and config.eval.is_generated:
            asked, trained = config.eval, sizes[job.needs]
            tokens = len(asked.tasks) * (asked.samples or 500) * sum(asked.lengths)
            sizes[job.name] = Size(tokens, tokens * trained.flops / trained.tokens / 3, 0)
        lines.append(f"{job.name:<{width}}{_columns(sizes.get(job.name))}  {state}".rstrip())
        lines.append(f"    {launcher.program} {job.verb} {shlex.join(job.arguments)}")
    total = Size(*(sum(size[part] for size in sizes.values()) for part in range(3)))  # type: ignore[arg-type]
    header = f"{'job':<{width}}{'tokens':>9}{'FLOPs':>10}{'disk':>9}"
    footer = "These are estimates. The token cache takes 2 bytes per token of the longest run more."
    return "\n".join([header, *lines, f"{f'{len(jobs)} jobs':<{width}}{_columns(total)}", footer])


def _columns(size: Size | None) -> str:
    if size is None:
        return f"{'-':>9}{'-':>10}{'-':>9}"
    disk = f"{short(size.disk, 'KMGT')}B" if size.disk else "-"
    return f"{short(size.tokens):>9}{size.flops:>10.1e}{disk:>9}"
