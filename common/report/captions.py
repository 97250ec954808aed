"""The legends of an exhibit's table and plot, which describe only what they show."""

from collections.abc import Sequence

from common.eval.intervals import Estimate
from common.report.exhibit import Exhibit, Point, Table, seeds_of
from common.report.panels import MOST_PANELS, Panels


def table_key(exhibit: Exhibit, table: Table) -> str:
    over_seeds, others = _intervals(exhibit.points)
    return _joined(
        over_seeds and "± gives the 95% interval of the mean over seeds (Student's t).",
        others and "Brackets give 95% intervals over examples.",
        bool(table.best) and "The best value is in bold.",
        any(table.published) and "Rows marked published are the paper's, not ours.",
    )


def plot_key(exhibit: Exhibit) -> str:
    if (panels := Panels.of(exhibit)) is None:
        return ""
    kind, every = panels.plot.kind, panels.shown.values()
    over_seeds, others = _intervals(panels.drawn() if kind in ("lines", "dots") else [])
    has_seeds = kind == "curves" and any(
        len(panels.runs(panels.points_of(series, points))) > 1
        for points in every
        for series in panels.series
    )
    return _joined(
        over_seeds
        and "Small dots are single seeds; markers and bars give their mean and its 95% interval "
        "(Student's t).",
        others
        and f"{'With one seed, bars' if over_seeds else 'Bars'} are 95% intervals over examples.",
        has_seeds and "Faint lines are single seeds, and strong ones their mean.",
        panels.count > MOST_PANELS
        and f"These are the first {MOST_PANELS} of {panels.count} panels; the CSV file has all.",
    )


def _intervals(points: Sequence[Point]) -> tuple[bool, bool]:
    """Return whether any value is a mean over seeds, and whether any other has an interval."""
    values = [point.value for point in points if isinstance(point.value, Estimate)]
    return any(map(seeds_of, values)), any(v.low != v.high and not seeds_of(v) for v in values)


def _joined(*sentences: str | bool) -> str:
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))
