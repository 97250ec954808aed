"""The `status` subcommand: a line for each job below a folder."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from common.base.markdown import printable
from common.base.terminal import duration, quantity, show
from common.cli.jobs import Launcher
from common.config.command import CommandConfig
from common.errors import UserError
from common.runs.status import State, Status, statuses

# Each column's heading and alignment.
COLUMNS = {
    "job": "<",
    "state": "<",
    "step": ">",
    "loss": ">",
    "tokens/s": ">",
    "time left": ">",
    "note": "<",
}
RESUMABLE = (State.INTERRUPTED, State.DEAD)
RESUME = " To resume a job, repeat its command, unless a scheduler has requeued it."


def command(config: CommandConfig, arguments: Sequence[str], launcher: Launcher) -> list[Path]:
    if len(arguments) != 1:
        raise UserError("status takes one folder.", f"Run `{launcher.program} status runs/`.")
    root, fix = Path(arguments[0]).expanduser(), "Give the out= of a run, sweep or reproduction."
    if not os.path.isdir(root):  # noqa: PTH112, as Path's raises for a name too long
        raise UserError(f"{root} is not a folder.", f"{fix} A single job creates it as it starts.")
    if not (jobs := list(statuses(root).values())):
        raise UserError(f"There is no job below {root}.", fix)
    show("\n".join([*_table(jobs), "", _summary(jobs)]))
    return []


def _table(jobs: list[Status]) -> list[str]:
    rows = [list(COLUMNS), *map(_cells, jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(COLUMNS.values(), widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def _cells(job: Status) -> list[str]:
    progress, left = job.progress, job.seconds_left
    steps = "/".join(f"{count:,}" for count in (progress.step, progress.steps) if count is not None)
    return [
        _one_line(job.name),
        job.state,
        steps or "-",
        "-" if progress.loss is None else f"{progress.loss:.4f}",
        "-" if progress.tokens_per_second is None else f"{progress.tokens_per_second:,.0f}",
        "-" if left is None else duration(left),
        _one_line(job.note),
    ]


def _one_line(text: str) -> str:
    """A name or an error must not steer the terminal, or pass for another job's line."""
    return printable(" ".join(text.split()))


def _summary(jobs: list[Status]) -> str:
    counts = Counter(job.state for job in jobs)
    states = ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state])
    resume = RESUME if counts.keys() & RESUMABLE else ""
    return f"{quantity(len(jobs), 'job')}: {states}.{resume}"
