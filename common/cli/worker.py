"""Running one job in a process of its own."""

import ctypes
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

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


def can_fork() -> bool:
    """Whether a copy of this process can run a job. A GPU's driver does not survive a fork."""
    import torch

    if sys.platform != "linux" or torch.accelerator.is_available():
        return False
    return hasattr(ctypes.CDLL(None), "omp_pause_resource_all")


def run_in_worker(
    command: list[str], fork: bool = False, variables: dict[str, str] | None = None
) -> Outcome:
    """Run a command, forwarding stop signals to it and leaving no process behind.

    After a signal, this waits for the command to save. It counts as stopped unless it finished.
    The command has no `-m`, since Lightning starts further ranks by running it again.

    Args:
        fork: run `python -m module ...` in a copy of this process, which has the imports already.
        variables: set in the command's environment.
    """
    running: list[subprocess.Popen[bytes] | _Fork] = []
    signals: list[int] = []

    def forward(number: int, _: Any) -> None:
        signals.append(number)
        for process in running:
            process.terminate()

    before = {stop: signal.signal(stop, forward) for stop in STOP_SIGNALS}
    with tempfile.TemporaryDirectory() as folder:
        error_file = Path(folder, "error")
        try:
            environment = os.environ | (variables or {}) | {ERROR_FILE: str(error_file)}
            if fork:
                running.append(_Fork(command, environment))
            else:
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


class _Fork:
    """Like `subprocess.Popen`, for a command that is `python -m module ...`."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        # A fork copies no threads, and OpenMP would wait for those of its pool for ever.
        soft_pause = 1
        ctypes.CDLL(None).omp_pause_resource_all(soft_pause)
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._run, args=(command[2:], environment))
        # Until the copy has reset them, its handlers are this process's, and would lose a signal.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self) -> int:
        self._process.join()
        return cast(int, self._process.exitcode)

    @staticmethod
    def _run(argv: list[str], environment: dict[str, str]) -> None:
        _die_with_parent()
        for stop in STOP_SIGNALS:
            signal.signal(stop, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.environ.update(environment)
        sys.argv = argv
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


def _die_with_parent() -> None:
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
