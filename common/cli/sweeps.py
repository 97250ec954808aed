"""`-m`: a sweep's jobs, and the checks that keep unlike runs out of one folder."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from common.cli.config import Composer
from common.cli.literal import literal_keys, split_literal
from common.config.training import TrainingConfig
from common.errors import UserError
from common.runs import upgrade
from common.runs.folder import RunFolder


def expand(composer: Composer, arguments: Sequence[str]) -> dict[str, list[str]]:
    """Return each job's arguments by its name, which is made of its swept keys."""
    _, overrides = split_literal(arguments, literal_keys(composer.schema))
    sweeps = [composer.files.swept(each) if each in overrides else None for each in arguments]
    choices = [sweep or [argument] for sweep, argument in zip(sweeps, arguments, strict=True)]
    jobs = {}
    for job in itertools.product(*choices):
        swept = sorted(each.lstrip("+") for each in itertools.compress(job, sweeps))
        jobs[",".join(swept).replace("/", "_")] = list(job)
    return jobs


def require_alike(trainings: Sequence[TrainingConfig]) -> None:
    """Keep the jobs that have not begun from silently joining runs that had other defaults."""
    from common.runs.resuming import require_own_folder  # which imports torch

    for config in trainings:
        try:
            require_own_folder(config)
        except UserError as error:
            if len(trainings) == 1 or not RunFolder(config.out).record():
                raise
            fix = "No job was started. To finish them all alike, add the values that it had."
            raise UserError(str(error), fix) from None
    new = [Path(config.out).expanduser() for config in trainings]
    new = [path for path in new if not RunFolder(path).record()]
    for folder in dict.fromkeys(path.parent for path in new):
        if earlier := next(filter(_is_earlier, sorted(folder.glob("*/run.json"))), None):
            print(
                f"Warning: an earlier release began {earlier.parent}, and the jobs that start "
                "beside it now get today's defaults. CHANGELOG.md lists those that changed.",
                file=sys.stderr,
            )


def _is_earlier(record_file: Path) -> bool:
    try:
        return upgrade.is_earlier(RunFolder(record_file.parent).record())
    except UserError:  # a damaged neighbour does not concern these jobs
        return False
