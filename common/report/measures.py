"""The measures on which arms are compared: the validation loss, and each evaluation's scores."""

from collections.abc import Sequence

from common.config.values import Values
from common.eval.intervals import Estimate
from common.report.arms import Arm
from common.report.caveats import add_caveats
from common.report.exhibit import Exhibit, distinct
from common.report.runs import Run, across, figure
from common.report.scale import share_their_text
from common.report.scores import (
    HELD_OUT,
    is_only_method,
    name_measure,
    named_rows,
    task_label,
)
from common.report.words import CONTROLS, METRICS, direction
from common.runs.results import Row

LOSS = "val/loss"
LESSER_METRICS = ("strict", "byte_perplexity")
PER_TOKEN = ("loss", "perplexity")
OTHER_TEXT = "The runs differ in validation text or tokenizer, so their losses are not comparable."
OTHER_EXAMPLES = "The runs were scored on different examples, so their scores are not ranked."
EXAMPLES = ("data", "not_ruler", "stand_in")  # the settings that say what was scored


class Measures:
    """The measures that any of `runs` has, by name."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.rows: dict[Run, dict[str, Row]] = {run: {} for run in runs}
        self._examples: dict[str, tuple[Row, str]] = {}
        self._comparable = share_their_text(runs)
        for run in runs:
            has_main = {row["task"] for row in run.rows if row["metric"] not in LESSER_METRICS}
            for method, row in named_rows(run):
                is_lesser = row["metric"] in LESSER_METRICS and row["task"] in has_main
                is_minor = is_lesser or row.get("method") in CONTROLS
                if not is_minor and row["task"] not in ("position", "openings"):
                    length = f" at {row['length']}" if row.get("length") else ""
                    by = "" if is_only_method(run, method) else method
                    name = f"{task_label(row)} {row['metric']}{length}{by and f', {by}'}"
                    self.rows[run][name], self._examples[name] = row, (row, by)
        has_loss = not any(run.is_only_scored for run in runs)
        self.names = distinct([LOSS] * has_loss + [*self._examples])
        self._unlike = {name for name in self._examples if not self._has_one_test_set(name)}

    def _has_one_test_set(self, name: str) -> bool:
        settings = [own[name].get("settings", {}) for own in self.rows.values() if name in own]
        return all(each.get(key) == settings[0].get(key) for each in settings for key in EXAMPLES)

    def of(self, run: Run, name: str) -> Estimate | None:
        return run.validation_loss() if name == LOSS else figure(self.rows[run].get(name))

    def is_comparable(self, name: str) -> bool:
        row: Row = {"task": "", "metric": "loss"} if name == LOSS else self._examples[name][0]
        depends_on_text = row["metric"] in PER_TOKEN or row["task"] in HELD_OUT
        return name not in self._unlike and (self._comparable or not depends_on_text)

    def direction(self, labels: Values) -> int:
        """Return which way a point's `measure` is better, or 0 if its values cannot be ranked."""
        name = labels["measure"]
        metric = "loss" if name == LOSS else self._examples[name][0]["metric"]
        return direction(metric) if self.is_comparable(name) else 0

    def add_means(self, exhibit: Exhibit, arm: Arm, /, **labels: object) -> None:
        for name in self.names:
            mean = across([self.of(run, name) for run in arm.runs])
            exhibit.add(mean, **arm.settings, **labels, seeds=len(arm.runs), measure=name)

    def describe(self, exhibit: Exhibit, by_pairs: bool = False) -> None:
        """Add each measure's display name and its caveats to the exhibit.

        Args:
            by_pairs: it compares the runs only in pairs, so that their differences do not matter.
        """
        exhibit.units[LOSS] = METRICS["nats"]
        for name, (row, method) in self._examples.items():
            length = f" at {row['length']:,} tokens" if row.get("length") else ""
            by = method and f" ({exhibit.shown('method', method)})"
            name_measure(exhibit, name, row, length + by)
        add_caveats(exhibit, ((run, row) for run, own in self.rows.items() for row in own.values()))
        if not (self._comparable or by_pairs):
            exhibit.caveat = f"{exhibit.caveat} {OTHER_TEXT}".strip()
        elif self._unlike and not by_pairs:
            exhibit.caveat = f"{exhibit.caveat} {OTHER_EXAMPLES}".strip()
