"""The runs below a folder, as a report reads them."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.eval.intervals import Estimate, over_seeds
from common.eval.results import Results, Row
from common.failures import FAILURES, read_failures
from common.run_folder import RunFolder, flatten


class Run:
    """A training run, or a folder with results alone. One that does not exist has no figures."""

    def __init__(self, path: Path, name: str) -> None:
        self.name, self.folder, self.results = name, RunFolder(path), Results(path)
        self.record, self.rows = self.folder.record(), self.results.rows()
        self.config = self.folder.config() if self.record else {}
        self.keys = {key: _text(value) for key, value in flatten(self.config).items()}

    @cached_property
    def metrics(self) -> list[Row]:
        return self.folder.metrics()

    @property
    def is_done(self) -> bool:
        return self.record.get("status") == "done"

    def validation_loss(self) -> Estimate | None:
        """That of the last step: a cut-off run has none."""
        loss = self.metrics[-1].get("val/loss") if self.is_done and self.metrics else None
        return None if loss is None else Estimate(loss)

    def row(self, task: str, metric: str, **others: Any) -> Row | None:
        """Return the newest row that has these values."""
        wanted = {"task": task, "metric": metric} | others
        return next((row for row in reversed(self.rows) if wanted.items() <= row.items()), None)


def figure(row: Row | None) -> Estimate | None:
    return Estimate(row["value"], row.get("low"), row.get("high"), row.get("n", 1)) if row else None


def across(figures: Sequence[Estimate | None]) -> Estimate | None:
    """Return one run's figure, or the mean over seeds. If a seed lacks it, it is missing."""
    present = [each for each in figures if each is not None]
    if not present or len(present) < len(figures):
        return None
    return present[0] if len(present) == 1 else over_seeds([each.value for each in present])


def find_runs(root: Path) -> tuple[list[Run], dict[str, str]]:
    """Return the runs, and by name what went wrong with any job or run."""
    runs, problems = [], {}
    for parent, folders, files in os.walk(root):
        path = Path(parent)
        name = path.relative_to(root).as_posix() if path != root else root.resolve().name
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
        try:
            if FAILURES in files:
                for job, cause in read_failures(path).items():
                    problems[(path / job).relative_to(root).as_posix()] = cause
            if "run.json" in files or "results.jsonl" in files:
                runs.append(run := Run(path, name))
                if run.record and not run.is_done:
                    status = f"Its status is {run.record.get('status')}."
                    problems.setdefault(name, run.record.get("error") or status)
        except UserError as error:
            problems[name] = " ".join(str(error).split())
    return runs, problems


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """Return the keys that were swept. Of those that change together, one stands for all."""
    keys = list(dict.fromkeys(key for run in runs for key in run.keys))
    names = ",".join(run.name.replace("/", ",") for run in runs).split(",")
    in_names = {name.partition("=")[0] for name in names}
    keys.sort(key=lambda k: (k not in in_names, k != "seed", not k.endswith(("name", "size"))))
    chosen: list[str] = []
    for key in keys:
        groups = {tuple(run.keys.get(k) for k in chosen) for run in runs}
        if len({tuple(run.keys.get(k) for k in (*chosen, key)) for run in runs}) > len(groups):
            chosen.append(key)
    return chosen


def _text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list) else value
