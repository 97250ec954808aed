"""A file by which a process shows that it is alive, to any machine that sees the folder.

A thread appends a line every few seconds, so a long start-up or validation keeps its heartbeat.
A process removes the file when it ends. One that is killed leaves it, and the lines grow old.

The file is appended to because NFS clients go on reading a file that was replaced by a rename.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ValidationError

from common.base.files import last_lines, require_format

HEARTBEAT_FORMAT = 1
INTERVAL = 10  # seconds between two lines
SILENCE = 120  # seconds without a line that mean death. It allows for a slow disk and clock skew.


class Progress(BaseModel):
    """What a process is doing, and how far its training is."""

    phase: str = "starting"
    since: float = 0  # when the phase or the step last changed, in Unix time
    step: int | None = None
    steps: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    seconds_per_step: float | None = None  # with validation and saving


class Beat(BaseModel):
    """One line of the file."""

    time: float
    host: str
    pid: int
    pid_space: str | None
    slurm_job: str | None
    progress: Progress

    @property
    def is_alive(self) -> bool:
        """On the process's own machine, its death shows at once."""
        if self.pid_space and self.pid_space == _pid_space() and not _exists(self.pid):
            return False
        return time.time() - self.time < SILENCE


class Heartbeat:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.progress = Progress()

    def update(self, phase: str, **progress: float | None) -> None:
        """Set what the next line says. It writes nothing, so each step may call it."""
        changes = {"phase": phase, "since": time.time(), **progress}
        self.progress = self.progress.model_copy(update=changes)

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Beat until the block ends. Nothing is left afterwards, not even a new, empty folder."""
        new_folders = [folder for folder in self.file.parents if not os.path.lexists(folder)]
        with suppress(OSError):
            self.file.parent.mkdir(parents=True, exist_ok=True)
        self.remove()  # a killed process may have left half a line
        self.update("starting")
        self._beat()
        ended = threading.Event()
        thread = threading.Thread(target=self._beat_until, args=(ended,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self.remove()
            with suppress(OSError):
                for folder in new_folders:
                    folder.rmdir()

    def last(self) -> Beat | None:
        """Return the newest line, or None if there is none."""
        for line in reversed(last_lines(self.file)):
            require_format(self.file, line.get("format"), HEARTBEAT_FORMAT)
            with suppress(ValidationError):
                return Beat.model_validate(line)
        return None

    def remove(self) -> None:
        with suppress(OSError):
            self.file.unlink()

    def _beat_until(self, ended: threading.Event) -> None:
        while not ended.wait(INTERVAL):
            self._beat()

    def _beat(self) -> None:
        beat = Beat(
            time=time.time(),
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=_pid_space(),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            progress=self.progress,
        )
        # The job's own writes report a full or read-only disk.
        with suppress(OSError), self.file.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": HEARTBEAT_FORMAT} | beat.model_dump()) + "\n")


@cache
def _pid_space() -> str | None:
    """Name this Linux machine and container. Two of them may have the same host name."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return None


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # which sends no signal
    except OSError as error:
        return isinstance(error, PermissionError)  # it is another user's
    return True
