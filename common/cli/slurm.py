"""What SLURM's queue says about our jobs.

submitit asks `sacct` instead, up to ten minutes apart. On a cluster that keeps no accounts, it
waits forever for a job that was killed. It also takes a requeued job's first result for its last.
"""

import os
import subprocess
import time
from collections.abc import Iterator

SHORTEST_PAUSE, LONGEST_PAUSE = 2, 60  # seconds between two questions to the controller


def as_ended(jobs: list[str]) -> Iterator[str]:
    """Yield each of these jobs when it has left the queue."""
    started = time.monotonic()
    while jobs:
        waited = time.monotonic() - started
        time.sleep(min(LONGEST_PAUSE, SHORTEST_PAUSE + waited / 100))
        if (states := _states()) is not None:
            yield from (job for job in jobs if job not in states)
            jobs = [job for job in jobs if job in states]


def requeue_unless_ended(job: str) -> None:
    """`scontrol requeue` alone would also bring back a job that its user has cancelled."""
    if (_states() or {}).get(job) == "RUNNING":
        subprocess.run(["scontrol", "requeue", job], check=True)


def _states() -> dict[str, str] | None:
    """Return the state of each of the user's jobs, or None if the controller does not answer."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i %T"]
    # A user's SQUEUE_STATES or SQUEUE_PARTITION would hide jobs that are alive.
    unfiltered = {name: x for name, x in os.environ.items() if not name.startswith("SQUEUE_")}
    listed = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=unfiltered)
    if listed.returncode:
        return None
    return dict(line.split() for line in listed.stdout.splitlines())
