"""Running a sweep's jobs, one after another."""

import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from common.errors import STOP_SIGNALS

STOPPED = 143


def run_sweep(command: list[str], jobs: list[tuple[str, list[str]]], out: str | None) -> int:
    """Run each job in `out/<its name>`, if there is an `out`, and return the sweep's exit status.

    Each job is a fresh process with no `-m`, since Lightning starts further ranks by running the
    command line again. A job that fails does not keep the others from running.
    """
    failed: dict[str, int] = {}
    running: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []

    def forward(number: int, _: Any) -> None:
        signals.append(number)
        for process in running:
            process.terminate()

    before = {stop: signal.signal(stop, forward) for stop in STOP_SIGNALS}
    try:
        for number, (name, arguments) in enumerate(jobs, 1):
            print(f"Job {number} of {len(jobs)}: {name}", file=sys.stderr, flush=True)
            own_out = [f"out={Path(out, name)}"] if out else []
            running[:] = [subprocess.Popen([*command, *arguments, *own_out])]
            if signals:
                running[0].terminate()
            status = running[0].wait()
            if signals or status == STOPPED:
                return STOPPED
            if status:
                failed[name] = status
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
    for name, status in failed.items():
        print(f"Job {name} failed with exit status {status}.", file=sys.stderr)
    if not failed:
        return 0
    return 2 if set(failed.values()) == {2} else 1
