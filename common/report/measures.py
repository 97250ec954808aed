"""The measures on which arms are compared: the validation loss, and each evaluation's scores."""

from collections.abc import Sequence
from typing import Any

from common.eval.intervals import Estimate
from common.eval.results import Row
from common.report.arms import Arm
from common.report.exhibit import Exhibit, distinct
from common.report.runs import Run, across, figure
from common.report.scale import share_their_text
from common.report.scores import CONTROLS, HELD_OUT, name_measure, named_rows, task_label
from common.report.words import METRICS, direction

LOSS = "val/loss"
LESSER_METRICS = ("strict", "byte_perplexity")
PER_TOKEN = ("loss", "perplexity")
OTHER_TEXT = "The runs differ in corpus or tokenizer, so losses per token are not comparable."


class Measures:
    """The measures that any of `runs` has, by name."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.rows: dict[Run, dict[str, Row]] = {run: {} for run in runs}
        self._examples: dict[str, tuple[Row, str]] = {}
        self._comparable = share_their_text(runs)
        for run in runs:
            for method, row in named_rows(run):
                is_minor = row["metric"] in LESSER_METRICS or row.get("method") in CONTROLS
                if not is_minor and row["task"] not in ("position", "openings"):
                    length = f" at {row['length']}" if row.get("length") else ""
                    # A model that was trained from scratch can only answer in context.
                    by = "" if method == "icl" and "backbone" not in run.config else method
                    name = f"{task_label(row)} {row['metric']}{length}{by and f', {by}'}"
                    self.rows[run][name], self._examples[name] = row, (row, by)
        self.names = distinct([LOSS, *self._examples])

    def of(self, run: Run, name: str) -> Estimate | None:
        return run.validation_loss() if name == LOSS else figure(self.rows[run].get(name))

    def direction(self, labels: dict[str, Any]) -> int:
        """Return which way a point's `measure` is better, or 0 if its values cannot be ranked."""
        name = labels["measure"]
        row: Row = {"task": "", "metric": "loss"} if name == LOSS else self._examples[name][0]
        depends_on_text = row["metric"] in PER_TOKEN or row["task"] in HELD_OUT
        return direction(row["metric"]) if self._comparable or not depends_on_text else 0

    def add_means(self, exhibit: Exhibit, arm: Arm, /, **labels: Any) -> None:
        for name in self.names:
            mean = across([self.of(run, name) for run in arm.runs])
            exhibit.add(mean, **arm.settings, **labels, seeds=len(arm.runs), measure=name)

    def describe(self, exhibit: Exhibit) -> None:
        """Add each measure's display name and its caveats to the exhibit."""
        exhibit.units[LOSS] = METRICS["nats"]
        for name, (row, method) in self._examples.items():
            length = f" at {row['length']:,} tokens" if row.get("length") else ""
            by = method and f" ({exhibit.shown('method', method)})"
            name_measure(exhibit, name, row, length + by)
        if not self._comparable:
            exhibit.caveat = f"{exhibit.caveat} {OTHER_TEXT}".strip()
