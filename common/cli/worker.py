"""Running one job in a process of its own."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import STOP_SIGNALS

STOPPED = 143
ERROR_FILE = "PROTEUS_MONE_ERROR_FILE"


class Outcome(NamedTuple):
    status: int
    error: str = ""
    signals: tuple[int, ...] = ()  # the stop signals that the worker's parent received

    @property
    def cause(self) -> str:
        """Why the job did not finish, on one line."""
        if self.error.strip():
            return " ".join(self.error.split())
        if self.status == STOPPED:
            return "A signal stopped it. Run the same command to resume."
        if self.status < 0:
            return f"It was killed by signal {-self.status}."
        return f"Exit status {self.status}."


def run_in_worker(command: list[str]) -> Outcome:
    """Run a command, forwarding stop signals to it and leaving no process behind.

    After a signal, this waits for the command to save. It counts as stopped unless it finished.
    The command has no `-m`, since Lightning starts further ranks by running it again.
    """
    running: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def forward(number: int, _: Any) -> None:
        signals.append(number)
        for process in running:
            process.terminate()

    before = {stop: signal.signal(stop, forward) for stop in STOP_SIGNALS}
    with tempfile.TemporaryDirectory() as folder:
        error_file = Path(folder, "error")
        try:
            environment = os.environ | {ERROR_FILE: str(error_file)}
            tie = _die_with_parent if sys.platform == "linux" else None
            running.append(subprocess.Popen(command, env=environment, preexec_fn=tie))
            if signals:
                running[0].terminate()
            status = running[0].wait()
        finally:
            for process in running:  # a caller's own handler may raise from within `wait`
                process.terminate()
                process.wait()
            for stop, handler in before.items():
                signal.signal(stop, handler)
        error = error_file.read_text("utf-8", errors="replace") if error_file.exists() else ""
    return Outcome(STOPPED if signals and status else status, error, tuple(signals))


def tell_parent(error: BaseException) -> None:
    """In a worker process, pass the cause of a failure to the sweep that started it."""
    if file := os.environ.get(ERROR_FILE):
        with suppress(OSError):  # the disk may be full, and the cause has been printed
            Path(file).write_text(str(error), "utf-8", errors="backslashreplace")


def _die_with_parent() -> None:
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
