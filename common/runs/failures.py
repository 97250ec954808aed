"""`failures.json`: the jobs of a sweep that did not finish. It exists only while there are any."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from common.base.atomic import write_json
from common.base.files import read_json, require_format

FAILURES, FAILURES_FORMAT = "failures.json", 1


def read_failures(folder: Path) -> dict[str, str]:
    """Return the cause of each by its job's name."""
    if not os.path.isfile(folder / FAILURES):  # noqa: PTH113, as Path's raises for a name too long
        return {}
    saved = read_json(folder / FAILURES)
    require_format(folder / FAILURES, saved.get("format"), FAILURES_FORMAT)
    return dict(saved.get("jobs", {}))


def record_outcome(folder: Path, job: str, cause: str | None) -> None:
    """Record a job's failure, or clear an earlier one if `cause` is None."""
    if cause is None and job not in read_failures(folder):
        return
    # A folder that cannot be written is why the job failed, and the job has said so.
    with suppress(OSError), FileLock(folder / ".failures.lock"):
        jobs = {name: why for name, why in (read_failures(folder) | {job: cause}).items() if why}
        if jobs:
            write_json(folder / FAILURES, {"format": FAILURES_FORMAT, "jobs": jobs})
        else:
            (folder / FAILURES).unlink(missing_ok=True)
