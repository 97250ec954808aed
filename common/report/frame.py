"""Result rows as a DataFrame."""

import warnings
from pathlib import Path

import pandas as pd

from common.errors import UserError
from common.report.caveats import COUNTS, caveats_of
from common.report.runs import Run, find_runs, one_per_seed
from common.runs.folder import run_of_checkpoint

COLUMNS = ["run", "task", "method", "length", "metric", "value", "low", "high", "n"]


def results(folder: str | Path) -> pd.DataFrame:
    """Return the results of every run below `folder`, with each run's config keys as columns.

    A finished run also has its last validation loss, as the task `validation` and the metric
    `loss`. A checkpoint's rows also have its `step`.

    What an evaluation's score depends on is in the columns `settings.*`, and its caveats are in
    `notes`. A copy of a run counts once, and one that is left out or unfinished is named in a
    warning.
    """
    if not (root := Path(folder).expanduser()).is_dir():
        raise UserError(f"{root} is not a folder.", "Give a run, or a folder that holds runs.")
    runs, problems = find_runs(root)
    counted, copies = one_per_seed([run for run in runs if run.record])
    for name, cause in (problems | copies).items():
        warnings.warn(f"{name}: {cause}", stacklevel=2)
    rows = [row for run in runs if run in counted or not run.record for row in _rows(run)]
    return pd.DataFrame(rows, columns=[*dict.fromkeys([*COLUMNS, *(k for r in rows for k in r)])])


def _rows(run: Run) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = [
        {key: row.get(key) for key in COLUMNS}
        | {count: row.get(count, 0) for count in COUNTS}
        | {"notes": " ".join(caveats_of(row))}
        | {f"settings.{key}": value for key, value in (row.get("settings") or {}).items()}
        for row in run.rows
    ]
    if loss := run.validation_loss():
        rows.append({"task": "validation", "metric": "loss", "value": loss.value})
    keys, checkpoint = run.keys, Path(f"{run.folder.path}.ckpt")
    step = checkpoint.stem.removeprefix("step-")
    if step.isdecimal() and (trained := run_of_checkpoint(checkpoint, must_exist=False)):
        keys = Run(trained.path, run.name).keys | {"step": int(step)}
    return [keys | row | {"run": run.name} for row in rows]
