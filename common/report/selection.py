"""The tasks, metrics and methods that a report is asked to show."""

from collections.abc import Iterable, Sequence

from common.config.values import Values
from common.config.verbs import ReportConfig
from common.errors import UserError
from common.report.exhibit import Exhibit, distinct
from common.report.measures import LOSS
from common.report.runs import Run

VALIDATION = {"task": "validation", "metric": "loss"}  # as a result row would name `LOSS`


class Selection:
    """By the label `task`, `metric` or `method`, the values to show."""

    def __init__(self, config: ReportConfig) -> None:
        asked = {"task": config.tasks, "metric": config.metrics, "method": config.methods}
        self.chosen = {label: values for label, values in asked.items() if values}

    def require_present(self, root: object, runs: Sequence[Run], papers: Sequence[Exhibit]) -> None:
        """Refuse a name that nothing has, or a choice that leaves nothing."""
        found: list[Values] = [row for run in runs for row in run.rows]
        found += [point.labels for exhibit in papers for point in exhibit.points]
        found += [VALIDATION] * any(run.record for run in runs)
        for label, values in self.chosen.items():
            offered = distinct(name for labels in found for name in _names(labels, label))
            for value in values:
                if value not in offered:
                    fix = f"Choose from: {', '.join(offered)}." if offered else "Leave it out."
                    raise UserError(f"{label}s: no result in {root} has the {label} {value}.", fix)
        if self.chosen and not any(self._has(labels, self.chosen) for labels in found):
            keys = " and ".join(f"{label}s" for label in self.chosen)
            raise UserError(f"No result in {root} fits the chosen {keys}.", "Choose more of them.")

    def narrow_run(self, run: Run) -> None:
        run.rows = [row for row in run.rows if self._has(row, self.chosen)]

    def narrow_general(self, exhibit: Exhibit) -> None:
        """The validation loss is the one measure that comes from no row."""
        if not self._has(VALIDATION, self.chosen):
            exhibit.points = [p for p in exhibit.points if p.labels.get("measure") != LOSS]

    def narrow_papers(self, exhibit: Exhibit) -> None:
        """A paper has names of its own, so a key applies only where it names something."""
        points = exhibit.points
        named = [
            label
            for label, values in self.chosen.items()
            if any(name in values for point in points for name in _names(point.labels, label))
        ]
        exhibit.points = [point for point in points if self._has(point.labels, named)]

    def _has(self, labels: Values, asked: Iterable[str]) -> bool:
        present = (label for label in asked if label in labels)
        return all({*_names(labels, label)} & {*self.chosen[label]} for label in present)


def _names(labels: Values, label: str) -> list[str]:
    """`rag@4` also answers to `rag`."""
    return [str(value).partition("@")[0], str(value)] if (value := labels.get(label)) else []
