"""The runs below a folder, as a report reads them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from common.config.data import Data
from common.config.values import Values
from common.errors import UserError
from common.eval.intervals import Estimate
from common.report.exhibit import seed_mean
from common.report.words import BLOCKS
from common.runs.folder import RunFolder
from common.runs.results import Results, Row
from common.runs.status import State, statuses
from common.runs.stored import completed, flatten
from common.runs.walk import folders_below, name_below


class Run:
    """A training run, or a folder that holds only results. A missing folder has no results.

    Attributes:
        keys: what shaped its training, by dotted name. Lists are JSON, so that all can be hashed.
            A model that was only scored with a schedule has the keys of that evaluation.
        state: what `status` says of it, or else what its record says.
    """

    def __init__(self, path: Path, name: str, state: State | None = None) -> None:
        self.name, self.folder, self.results = name, RunFolder(path), Results(path)
        self.record, self.rows = self.folder.record(), self.results.rows()
        self.state = state or self.record.get("status")
        self.config = completed(self.folder.config()) if self.record else {}
        self.data = Data.parse(self.config["data"], "data.") if self.config.get("data") else None
        retired = self.folder.retired_keys() if self.record else {}
        self.keys: Values = {k: _text(v) for k, v in (flatten(self.config) | retired).items()}
        if not self.record:
            self.keys = _scored_with(self.rows, path.name)
        self.metrics = self.folder.metrics()
        self.links: list[str] = []  # its other names

    @property
    def context(self) -> int | None:
        return self.data.context if self.data else None

    @property
    def backbone(self) -> str | None:
        """The name of the frozen model, unless the run trained one from scratch."""
        return self.keys.get("backbone.name")

    @property
    def is_only_scored(self) -> bool:
        return bool(self.keys) and not self.record

    @property
    def is_done(self) -> bool:
        return self.record.get("status") == "done"

    @property
    def has_diverged(self) -> bool:
        """Whether the run diverged, so that repeating it would fail the same way."""
        return self.record.get("status") == "failed" and bool(self.record.get("diverged"))

    def validation_loss(self) -> Estimate | None:
        """Return the last step's loss, or None if the run was interrupted or diverged."""
        loss = self.metrics[-1].get("val/loss") if self.is_done and self.metrics else None
        return None if loss is None or not math.isfinite(loss) else Estimate(loss)

    def row(self, task: str, metric: str, **others: object) -> Row | None:
        """Return the newest row that has these values."""
        wanted = {"task": task, "metric": metric} | others
        return next((row for row in reversed(self.rows) if wanted.items() <= row.items()), None)


def _scored_with(rows: list[Row], folder_name: str) -> Values:
    """Return the model and the schedule, if all rows share them, and what else was swept."""
    found = [
        {k: v for k, v in row.get("settings", {}).items() if k == "hf" or k.startswith("schedule.")}
        for row in rows
    ]
    if not found or BLOCKS not in found[0] or any(keys != found[0] for keys in found):
        return {}
    swept = re.findall(r"([\w.]+)=(.*?)(?=,[\w.]+=|$)", folder_name)
    return dict(swept) | found[0]


def compared_by_keys(runs: Sequence[Run]) -> list[Run]:
    """Return the trained runs, or if there are none, the models that were only scored."""
    if trained := [run for run in runs if run.record]:
        return trained
    scored = [run for run in runs if run.is_only_scored]
    # Two with the same keys differ in something unknown, and must not pass for two seeds.
    are_distinct = len({frozenset(run.keys.items()) for run in scored}) == len(scored)
    return scored if are_distinct else []


def figure(row: Row | None) -> Estimate | None:
    return Estimate(row["value"], row.get("low"), row.get("high"), row.get("n", 1)) if row else None


def across(figures: Sequence[Estimate | None]) -> Estimate | None:
    """Return one run's value, or the mean over seeds. Return None if any seed lacks it."""
    present = [each for each in figures if each is not None]
    if not present or len(present) < len(figures):
        return None
    return present[0] if len(present) == 1 else seed_mean([each.value for each in present])


def find_runs(root: Path) -> tuple[list[Run], dict[str, str]]:
    """Return the runs, each once, and by name what went wrong with any job or run."""
    jobs = statuses(root)
    problems = {job.name: job.problem for job in jobs.values() if job.problem}
    runs: dict[Path, Run] = {}

    def complain(path: Path, why: str) -> None:
        problems.setdefault(name_below(root, path), why)

    for path, files in folders_below(root, complain):
        name = name_below(root, path)
        if files is None:
            if run := runs.get(path.resolve()):
                run.links.append(name)
        elif "run.json" in files or "results.jsonl" in files:
            try:
                runs[path.resolve()] = Run(path, name, jobs[path].state if path in jobs else None)
            except UserError as error:
                problems[name] = " ".join(str(error).split())
    _name_data_alike(runs.values())
    return list(runs.values()), problems


def _name_data_alike(runs: Iterable[Run]) -> None:
    """Give the same `keys` to runs whose data differs only in path, or parent only in seed."""
    first: dict[tuple[str, str], object] = {}
    for run in runs:
        for key in ("data.path", "data.validation_path"):
            if run.keys.get(key) and (fingerprint := run.record.get("data_fingerprint")):
                run.keys[key] = first.setdefault((key, fingerprint), run.keys[key])
        if (parent := run.record.get("parent") or {}).get("recipe"):
            key = parent["key"]
            run.keys[key] = first.setdefault((key, parent["recipe"]), run.keys.get(key))


def one_per_seed(runs: Sequence[Run]) -> tuple[list[Run], dict[str, str]]:
    """Return one run of each config and seed, and by name why each of the others is left out.

    A finished run is preferred, and then the one with the most results.
    """
    alike = defaultdict(list)
    for run in runs:
        alike[frozenset(item for item in run.keys.items() if item[1] is not None)].append(run)
    counted = []
    others: dict[str, str] = {}
    for group in alike.values():
        counted.append(best := max(group, key=lambda run: (run.is_done, len(run.rows))))
        others |= {run.name: _likeness(run, best) for run in group if run is not best}
        others |= {link: f"It links to {run.name}." for run in group for link in run.links}
    return counted, others


def _likeness(run: Run, counted: Run) -> str:
    if run.record.get("id") and run.record["id"] == counted.record.get("id"):
        return f"It is a copy of {counted.name}."
    if run.record.get("data_fingerprint") != counted.record.get("data_fingerprint"):
        return f"It has the config and seed of {counted.name}, but its data differed."
    return f"It has the config and seed of {counted.name}."


def differing_keys(runs: Sequence[Run], ignoring: Sequence[str] = ()) -> list[str]:
    """Return the keys that were swept. Of those that change together, one stands for all.

    A key that the runs are named after always counts. The seed stands only for keys that equal it,
    as runs that differ in it alone are averaged.
    """
    keys = list(dict.fromkeys(key for run in runs for key in run.keys if key not in ignoring))
    names = ",".join(run.name.replace("/", ",") for run in runs).split(",")
    in_names = {name.partition("=")[0] for name in names}

    def is_seed(key: str) -> bool:
        return key.endswith("seed") and all(
            run.keys[key] == run.keys.get("seed") for run in runs if key in run.keys
        )

    keys = [key for key in keys if key == "seed" or not is_seed(key)]
    keys.sort(key=lambda k: (k == "seed", k not in in_names, not k.endswith(("name", "size"))))
    chosen: list[str] = []
    for key in keys:
        known = [] if key in in_names and key != "seed" else chosen
        groups = {tuple(run.keys.get(k) for k in known) for run in runs}
        if len({tuple(run.keys.get(k) for k in (*known, key)) for run in runs}) > len(groups):
            chosen.append(key)
    return chosen


def _text(value: object) -> object:
    """A list becomes JSON, in which 1 and 1.0 are spelled alike."""
    if not isinstance(value, list):
        return value
    return json.dumps([int(x) if isinstance(x, float) and x.is_integer() else x for x in value])
