"""The state and progress of each job below a folder, from its files alone. It imports no torch."""

import os
import time
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from common.base.files import last_lines
from common.base.terminal import duration
from common.config.values import Values, dotted
from common.errors import UserError
from common.runs.failures import read_failures
from common.runs.folder import RunFolder
from common.runs.heartbeat import Beat, Progress
from common.runs.job_list import Entry, JobList
from common.runs.walk import folders_below, name_below

# These hold many files and no job.
RUNS_OWN = ("backbone", "checkpoints", "model", "samples", "wandb")
LONG_PHASE = 60  # seconds after which a note says for how long a job has been in its phase or step


class State(StrEnum):
    RUNNING = "running"
    STALLED = "stalled"  # it holds its lock, but its heartbeat has stopped
    QUEUED = "queued"
    NOT_STARTED = "not started"
    INTERRUPTED = "interrupted"
    DEAD = "dead"
    FAILED = "failed"
    UNREADABLE = "unreadable"
    DONE = "done"


@dataclass(frozen=True)
class Status:
    name: str
    state: State
    note: str = ""
    progress: Progress = field(default_factory=Progress)

    @property
    def seconds_left(self) -> float | None:
        step, steps, pace = self.progress.step, self.progress.steps, self.progress.seconds_per_step
        if self.state != State.RUNNING or step is None or steps is None or pace is None:
            return None
        return (steps - step) * pace

    @property
    def problem(self) -> str | None:
        """What a report says of an unfinished job, if it has begun or is queued."""
        if self.state in (State.DONE, State.NOT_STARTED):
            return None
        if self.state in (State.FAILED, State.UNREADABLE) and self.note:
            return self.note
        return f"It is {self.state}. {self.note}".strip()


class _InSweep(NamedTuple):
    """What a sweep or a reproduction knows of one of its jobs."""

    entry: Entry = Entry()
    failure: str | None = None
    beat: Beat | None = None
    is_queued: bool = False


def statuses(root: Path) -> dict[Path, Status]:
    """Return each job below `root` by its path. A job with no folder has that of its name."""
    jobs: dict[Path, _InSweep] = {}
    unreadable: dict[Path, str] = {}
    for path, files in folders_below(root, unreadable.setdefault, skip=RUNS_OWN):
        if files is None:
            continue
        try:
            jobs |= {path / name: job for name, job in _jobs_of(path).items()}
        except (UserError, OSError) as error:
            unreadable[path] = _cause(error)
        if "run.json" in files or RunFolder(path).heartbeat.file.name in files:
            jobs.setdefault(path, _InSweep())
    found = {}
    for path, job in jobs.items():
        try:
            found[path] = _status(name_below(root, path), RunFolder(path), job)
        except (UserError, OSError, ValidationError) as error:
            unreadable[path] = _cause(error)
    return found | {
        path: Status(name_below(root, path), State.UNREADABLE, why)
        for path, why in unreadable.items()
    }


def _jobs_of(folder: Path) -> dict[str, _InSweep]:
    listed = JobList(folder)
    entries, failures = listed.entries(), read_failures(folder)
    commands = {entry.queued_by for entry in entries.values() if entry.queued_by}
    waiting = {command for command in commands if _is_alive(listed.heartbeat(command).last())}
    unlisted = {name: Entry() for name in failures if name not in entries}
    return {
        name: _InSweep(
            entry=entry,
            failure=failures.get(name),
            beat=listed.heartbeat(name).last(),
            is_queued=entry.queued_by in waiting,
        )
        for name, entry in (entries | unlisted).items()
    }


def _status(name: str, run: RunFolder, job: _InSweep) -> Status:
    if not os.path.isdir(run.path):  # noqa: PTH112, as Path's raises for a name too long
        return Status(name, *_state({}, beat=None, is_locked=False, job=job))
    beat = run.heartbeat.last()
    is_locked = run.record().get("status") == "running" and run.is_locked()
    record = run.record()  # after the lock, so that a run that ends meanwhile is not called dead
    state, note = _state(record, beat, is_locked, job)
    if beat and beat.progress.loss is not None and state != State.DONE:
        return Status(name, state, note, beat.progress)
    return Status(name, state, note, _logged(run, record))


def _state(record: Values, beat: Beat | None, is_locked: bool, job: _InSweep) -> tuple[State, str]:
    """Return a job's state and a note, by the first case that applies.

    Args:
        record, beat, is_locked: those of its run, if it is a training.
    """
    status = record.get("status")
    if beat and beat.is_alive:
        return State.RUNNING, _activity(beat)
    if status == "done":
        return State.DONE, ""
    if is_locked:  # a run with no heartbeat, or a frozen one
        return (State.STALLED, _last_seen(beat)) if beat else (State.RUNNING, "")
    if job.beat and job.beat.is_alive:
        doing = "Starting" if job.entry.verb == "train" else "Running"
        return State.RUNNING, f"{doing} {_where(job.beat)}."
    if job.beat:
        return State.DEAD, _last_seen(beat or job.beat)
    if job.is_queued:
        return State.QUEUED, ""
    if job.failure:
        return State.FAILED, job.failure
    if beat:
        return State.DEAD, _last_seen(beat)
    if status == "running":
        return State.DEAD, "No process holds its lock."
    if status == "failed":
        return State.FAILED, str(record.get("error") or "")
    if record or job.entry.state == "started":
        return State.INTERRUPTED, ""
    if job.entry.state == "done" and job.entry.verb != "train":  # else its run was deleted
        return State.DONE, ""
    return State.NOT_STARTED, ""


def _logged(run: RunFolder, record: Values) -> Progress:
    """Return the progress of the last row of metrics. Its pace leaves out validation and saving."""
    if not record:
        return Progress()
    row = (last_lines(run.metrics_file) or [{"step": 0}])[-1]
    progress = Progress(
        step=row.get("step"),
        steps=record.get("steps") or dotted(run.config()).get("trainer.max_steps"),
        loss=row.get("train/loss"),
        tokens_per_second=row.get("tokens_per_second"),
    )
    if progress.step and progress.tokens_per_second and (tokens := row.get("tokens")):
        progress.seconds_per_step = tokens / progress.step / progress.tokens_per_second
    return progress


def _is_alive(beat: Beat | None) -> bool:
    return beat is not None and beat.is_alive


def _activity(beat: Beat) -> str:
    """A job that hangs keeps its heartbeat, and shows here."""
    phase, seconds = beat.progress.phase, beat.time - beat.progress.since
    doing = f"{phase.capitalize()} {_where(beat)}"
    if seconds < LONG_PHASE:
        return f"{doing}."
    return f"{doing}, {'with no step ' * (phase == 'training')}for {duration(seconds)}."


def _last_seen(beat: Beat) -> str:
    return f"Its last heartbeat was {duration(time.time() - beat.time)} ago, {_where(beat)}."


def _where(beat: Beat) -> str:
    process = f"SLURM job {beat.slurm_job}" if beat.slurm_job else f"pid {beat.pid}"
    return f"on {beat.host} ({process})"


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error.filename or 'It'} cannot be read: {error.strerror}."
    if isinstance(error, ValidationError):
        return "Its run.json or metrics.jsonl is damaged."
    return " ".join(str(error).split())
