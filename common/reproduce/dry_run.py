"""`reproduce dry_run=true`: the list of jobs, with their cost."""

import shlex
from collections.abc import Collection

from common.base.terminal import quantity
from common.cli.jobs import Job
from common.config.estimate import rounded
from common.report.scale import short
from common.reproduce.costs import Cost, Costs, trainings_of
from common.runs.folder import RunFolder

NODE = 8  # GPUs


def list_jobs(jobs: list[Job], costs: Costs) -> str:
    by_job, trainings = costs.of(jobs), trainings_of(jobs, costs.launcher)
    width = max(len(job.name) for job in jobs) + 2
    lines = [f"{'job':<{width}}{'tokens':>9}{'FLOPs':>10}{'disk':>9}{'hours':>11}"]
    for job in jobs:
        cost, notes = by_job.get(job.name), []
        if cost and (config := trainings.get(job.name)):
            notes += ["measured"] if cost.rate else []
            notes += ["done"] if RunFolder(config.out).is_finished() else []
        columns = _columns([cost] if cost else [])
        lines.append(f"{job.name:<{width}}{columns}  {', '.join(notes)}".rstrip())
        lines.append(f"    {costs.launcher.program} {job.verb} {shlex.join(job.arguments)}")
    if cached := costs.token_caches(jobs).total():
        lines.append(f"{'token cache':<{width}}{'-':>9}{'-':>10}{in_bytes(cached):>9}{'-':>11}")
    lines.append(f"{quantity(len(jobs), 'job'):<{width}}{_columns(by_job.values(), cached)}")
    return "\n".join([*lines, *describe_hours(jobs, costs)])


def describe_hours(jobs: list[Job], costs: Costs) -> list[str]:
    """Return sentences that keep the measured hours apart from the estimated ones."""
    by_job, trainings = costs.of(jobs), trainings_of(jobs, costs.launcher)
    lines = []
    for hardware in dict.fromkeys(cost.rate.hardware for cost in by_job.values() if cost.rate):
        hours = {n: c.hours for n, c in by_job.items() if c.rate and c.rate.hardware == hardware}
        measured = [hours.pop(name) for name in trainings if name in hours]
        count = quantity(len(measured), "training")
        lines.append(f"Measured by `pilot`, for {count}: {hardware.describe(sum(measured))}.")
        if hours:
            count, more = quantity(len(hours), "evaluation"), sum(hours.values())
            lines.append(f"Estimated at the same FLOP/s, for {count}: {hardware.describe(more)}.")
    if assumed := [cost.flops for cost in by_job.values() if not cost.rate]:
        count = quantity(len(assumed), "job")
        lines.append(f"Not measured, for {count}: {costs.asked.describe_time(sum(assumed), NODE)}")
    return [
        *lines,
        "Start-up, validation and checkpoints take further time, and generating answers is slower "
        "than its FLOPs suggest.",
    ]


def in_bytes(size: float) -> str:
    return f"{short(size, 'KMGT')}B"


def _columns(costs: Collection[Cost], more_disk: int = 0) -> str:
    if not costs:
        return f"{'-':>9}{'-':>10}{'-':>9}{'-':>11}"
    tokens, flops = sum(cost.tokens for cost in costs), sum(cost.flops for cost in costs)
    disk = more_disk + sum(cost.disk for cost in costs)
    # The hours of a CPU and of a GPU have no sum.
    is_mixed = len({cost.rate is None or cost.rate.is_gpu for cost in costs}) > 1
    hours = "-" if is_mixed else rounded(sum(cost.hours for cost in costs))
    return f"{short(tokens):>9}{flops:>10.1e}{in_bytes(disk) if disk else '-':>9}{hours:>11}"
