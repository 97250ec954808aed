"""`.jobs/`: which jobs a sweep or a reproduction has, and how far each has come.

Only `status` and reports read it, so no job fails because it cannot be written.
"""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from common.base.atomic import write_json
from common.base.files import read_json, require_format
from common.base.hashing import digest
from common.config.values import Values
from common.errors import UserError
from common.runs.failures import record_outcome
from common.runs.heartbeat import Heartbeat

JOBS, JOBS_FORMAT = ".jobs", 1


class Entry(BaseModel):
    verb: str | None = None
    state: Literal["listed", "started", "done", "failed"] = "listed"
    queued_by: str | None = None  # the command that is waiting for the job to end


class _Stored(BaseModel):
    jobs: dict[str, Entry]


class JobList:
    """The jobs that write below the folder `out`."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self._folder = out / JOBS
        self._file = self._folder / "jobs.json"

    def entries(self) -> dict[str, Entry]:
        if not os.path.isfile(self._file):  # noqa: PTH113, as Path's raises for a name too long
            return {}
        saved = read_json(self._file)
        require_format(self._file, saved.get("format"), JOBS_FORMAT)
        try:
            return _Stored.model_validate(saved).jobs
        except ValidationError:
            raise UserError(f"{self._file} is damaged.", "Delete it.") from None

    def heartbeat(self, name: str) -> Heartbeat:
        """Return the heartbeat of a job, or of the command that an entry is `queued_by`."""
        return Heartbeat(self._folder / f"{digest(name)[:16]}.heartbeat")

    @contextmanager
    def queued(self, verbs: Mapping[str, str]) -> Iterator[None]:
        """List jobs, given as their subcommands by name. They are queued while the block lasts."""
        command = uuid.uuid4().hex
        with self.heartbeat(command).beating():
            for name in verbs:
                self.heartbeat(name).remove()  # that of an earlier launch, which was killed
            self._update({n: {"verb": verb, "queued_by": command} for n, verb in verbs.items()})
            yield

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Show a job as running while the block lasts. Call it on the machine that runs the job."""
        with self.heartbeat(name).beating():
            self._update({name: {"state": "started"}})
            yield

    def end(self, name: str, cause: str | None) -> None:
        """Record that a job has finished, or the cause of its failure."""
        record_outcome(self.out, name, cause)
        self._update({name: {"state": "done" if cause is None else "failed", "queued_by": None}})
        self.heartbeat(name).remove()

    def _update(self, changes: Mapping[str, Values]) -> None:
        """Change the fields of these jobs. A list that is damaged or newer is left as it is."""
        with suppress(OSError, UserError), FileLock(self._folder / "lock"):
            jobs = {name: entry.model_dump() for name, entry in self.entries().items()}
            jobs |= {name: jobs.get(name, {}) | fields for name, fields in changes.items()}
            write_json(self._file, {"format": JOBS_FORMAT, "jobs": jobs})
