"""An `Exhibit` is a table or figure of a report, stored as labelled points."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from common.config.values import Values
from common.eval.intervals import Estimate, over_seeds
from common.report.words import capitalized, label_words, setting_text, value_words

T = TypeVar("T")
MISSING = "missing"
# Only these labels' values are reworded for display, as any other may be a user's own text.
WORDED = ("measure", "metric", "task", "method", "figure", "loss", "runs", "model", "model.name")


class SeedMean(Estimate):
    """A mean over seeds that keeps each seed's value, so that a plot can show them."""

    seeds: tuple[float, ...] = ()


def seed_mean(values: Sequence[float]) -> SeedMean:
    mean = SeedMean(*over_seeds(values))
    mean.seeds = tuple(values)
    return mean


def seeds_of(value: object) -> tuple[float, ...]:
    return value.seeds if isinstance(value, SeedMean) and len(value.seeds) > 1 else ()


class Point(NamedTuple):
    labels: Values
    value: Estimate | int | str | None  # an int is a count, and None a result that is missing
    published: bool = False


class Plot(NamedTuple):
    """Which labels go where. `lines` needs numbers along x; `heat` has its one series along y."""

    x: str
    series: tuple[str, ...] = ()
    panel: str | None = None
    y: str = ""
    kind: str = "lines"  # lines, curves (lines with many points and no marks), dots or heat
    log_x: bool = False
    log_y: bool = False
    published: bool = False  # also draw the published points
    zero_line: bool = False
    without: tuple[str, tuple[str, ...]] = ("", ())  # leave out these values of this label
    only: tuple[str, str] | None = None  # draw just the points with this value of this label
    mean_over: str | None = None  # points that differ in this label alone are a series' seeds
    below_x: str | None = None  # for dots: the label whose value stands below each tick
    by_position: tuple[str, ...] = ()  # the panels whose x is a position, on a linear axis
    share_axes: bool = True


class Best(NamedTuple):
    """Which values of a table are set in bold.

    Args:
        among: points that differ only in these labels compete.
        direction: from a point's labels, 1 if higher is better, -1 if lower is, 0 to leave it out.
    """

    among: tuple[str, ...]
    direction: Callable[[Values], int] = lambda _: 1


class Table(NamedTuple):
    header: list[str]
    rows: list[list[tuple[str, str]]]  # each cell's text, and its interval
    labels: int  # how many columns name the row
    published: list[bool]
    best: frozenset[tuple[int, int]] = frozenset()  # row and column of each bold cell
    numeric: frozenset[int] = frozenset()  # the columns that hold no text


@dataclass
class Exhibit:
    """One table or figure of a report.

    Args:
        name: the stem of its file names.
        rows, column: the labels that lay out its table. With no `column`, it is only a plot.
        scale: a description of what was run, so that a small run is not taken for the paper's.
        caveat: a warning that is appended to the scale, which every format shows.
        names: display names for its labels and values, which override those in `words.py`.
        units: the y-axis label of each panel.
        quantities: for panels by `measure`, what each shows. Those that agree share their y axis.
    """

    name: str
    title: str
    note: str = ""
    rows: tuple[str, ...] = ()
    column: str | None = None
    plot: Plot | None = None
    scale: str = ""
    caveat: str = ""
    points: list[Point] = field(default_factory=list)
    best: Best | None = None
    names: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    quantities: dict[str, str] = field(default_factory=dict)

    def add(self, value: Estimate | int | str | None, **labels: object) -> None:
        self.points.append(Point(labels, value))

    def add_published(self, value: float | None, **labels: object) -> None:
        if value is not None:
            self.points.append(Point({"source": "published"} | labels, Estimate(value), True))

    @property
    def caption(self) -> str:
        return f"{self.scale} {self.note}".strip()

    def heading(self, label: str) -> str:
        return self.names.get(label) or label_words(label)

    def shown(self, label: str | None, value: object) -> str:
        """Return the value of a label as a reader sees it."""
        if label in WORDED or label == self.column:
            return self.names.get(str(value)) or value_words(value)
        return setting_text(label, value)

    def table(self) -> Table | None:
        """Columns that would be empty are left out."""
        if self.column is None:
            return None
        points = [point for point in self.points if point.value != ""]
        columns = distinct(point.labels[self.column] for point in points)
        labels = [key for key in self.rows if any(p.labels.get(key, "") != "" for p in self.points)]
        grid: dict[tuple[Any, ...], dict[object, Point]] = {}
        for point in self.points:
            key = (point.published, *(self.shown(k, point.labels.get(k, "")) for k in labels))
            grid.setdefault(key, {})[point.labels[self.column]] = point
        rows = [
            [(text, "") for text in key[1:]]
            + [_cell(own[column]) if column in own else ("", "") for column in columns]
            for key, own in grid.items()
        ]
        winners, places = self._winners(), list(enumerate(columns, len(labels)))
        best = frozenset(
            (row, place)
            for row, own in enumerate(grid.values())
            for place, column in places
            if id(own.get(column)) in winners
        )
        numbers = {p.labels[self.column] for p in points if isinstance(p.value, Estimate | int)}
        numeric = frozenset(place for place, column in places if column in numbers)
        header = [*map(self.heading, labels), *map(self._column_heading, columns)]
        return Table(header, rows, len(labels), [key[0] for key in grid], best, numeric)

    def _column_heading(self, value: object) -> str:
        text = self.shown(self.column, value)
        return text if self.column in ("task", "method") or len(text) < 2 else capitalized(text)

    def _winners(self) -> set[int]:
        """Return the ids of the best points. Values that print alike tie; if all do, none wins."""
        if self.best is None:
            return set()
        (among, direction), contests = self.best, defaultdict(list)
        for point in self.points:
            sign = direction(point.labels)
            if sign and isinstance(point.value, Estimate) and math.isfinite(point.value.value):
                same = sorted(item for item in point.labels.items() if item[0] not in among)
                score = sign * point.value.value
                contests[point.published, *same].append((score, _cell(point)[0], id(point)))
        winners: set[int] = set()
        for entries in contests.values():
            top = max(entries)[1]
            tied = {identity for _, text, identity in entries if text == top}
            winners |= tied if len(tied) < len(entries) else set()
        return winners


def distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def _cell(point: Point) -> tuple[str, str]:
    if (figure := point.value) is None or isinstance(figure, str):
        return MISSING if figure is None else figure, ""
    if isinstance(figure, int):
        return f"{figure:,}", ""
    if point.published:
        return f"{figure.value:.6g}", ""
    form = _form(figure.value)
    text = format(figure.value, form)
    if figure.low is None or figure.high is None or figure.low == figure.high:
        return text, ""
    if seeds_of(figure):
        return text, f"± {figure.high - figure.value:{form}}"
    return text, f"({figure.low:{form}} to {figure.high:{form}})"


def _form(value: float) -> str:
    """Return a format that a value shares with its interval."""
    size = abs(value)
    if size >= 1e6 or 0 < size < 1e-4:
        return ".2e"
    if 0 < size < 0.01:
        return ".4f"
    return f".{3 if size < 10 else 2 if size < 100 else 1 if size < 1000 else 0}f"
