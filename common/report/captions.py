"""The legends of an exhibit's table and plot, which describe only what they show."""

from collections.abc import Sequence

from common.eval.intervals import Estimate
from common.report.exhibit import Exhibit, Point, Table, seeds_of
from common.report.measures import LOSS
from common.report.panels import MOST_PANELS, WARM_UP, Panels, numbers, zoomed_range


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
    drawn = panels.drawn() if kind in ("lines", "dots") else []
    over_seeds, others = _intervals(drawn)
    bars = " or ".join(sorted({"bands" if panels.has_bands(p) else "bars" for p in panels.shown}))
    losses = [numbers(point) for point in drawn if point.labels.get("measure") == LOSS]
    has_seeds = kind == "curves" and any(
        len(panels.runs(panels.points_of(series, points))) > 1
        for points in every
        for series in panels.series
    )
    return _joined(
        over_seeds
        and f"Small dots are single seeds; markers and {bars} give their mean and its 95% interval "
        "(Student's t).",
        others
        and f"{'With one seed, ' * over_seeds}{bars} are 95% intervals over examples.".capitalize(),
        any(value is not None and low is None for value, low, _ in losses)
        and "The validation loss of a single seed has no interval.",
        any(zoomed_range(panels.plot, points) for points in every)
        and f"The y axis fits the last {1 - WARM_UP:.0%} of the steps and cuts off earlier losses.",
        has_seeds and "Faint lines are single seeds, and strong ones their mean.",
        any(series.is_control for series in panels.series) and "Controls are drawn faintly.",
        panels.count > MOST_PANELS
        and f"These are the first {MOST_PANELS} of {panels.count} panels; the CSV file has all.",
    )


def _intervals(points: Sequence[Point]) -> tuple[bool, bool]:
    """Return whether any value is a mean over seeds, and whether any other has an interval."""
    values = [point.value for point in points if isinstance(point.value, Estimate)]
    return any(map(seeds_of, values)), any(v.low != v.high and not seeds_of(v) for v in values)


def _joined(*sentences: str | bool) -> str:
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))
