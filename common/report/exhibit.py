"""A table or figure, as labelled points."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from common.eval.intervals import Estimate

T = TypeVar("T")
MISSING = "missing"


class Point(NamedTuple):
    labels: dict[str, Any]
    value: Estimate | int | str | None  # an int is a count, and None a result that is missing
    published: bool = False


class Plot(NamedTuple):
    """Which labels go where. `lines` needs numbers along x; `heat` has its one series along y."""

    x: str
    series: tuple[str, ...] = ()
    panel: str | None = None
    y: str = ""
    kind: str = "lines"  # lines, dots or heat
    log_x: bool = False
    log_y: bool = False
    published: bool = False  # also draw the published points
    zero_line: bool = False
    without: tuple[str, tuple[str, ...]] = ("", ())  # leave out these values of this label
    only: tuple[str, str] | None = None  # draw just the points with this value of this label


class Table(NamedTuple):
    header: list[str]
    rows: list[list[tuple[str, str]]]  # each cell's text, and its interval
    labels: int  # how many columns name the row
    published: list[bool]


@dataclass
class Exhibit:
    """Args:
    name: of its files.
    rows, column: the labels that lay out its table. With no `column`, it is a plot alone.
    scale: what was run, so that a small run cannot pass for a paper's.
    caveat: for a reproduction to add to the scale, which every format shows.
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

    def add(self, value: Estimate | int | str | None, **labels: Any) -> None:
        self.points.append(Point(labels, value))

    def add_published(self, value: float | None, **labels: Any) -> None:
        if value is not None:
            self.points.append(Point({"source": "published"} | labels, Estimate(value), True))

    @property
    def caption(self) -> str:
        return f"{self.scale} {self.note}".strip()

    def table(self) -> Table | None:
        if self.column is None:
            return None
        columns = distinct(str(point.labels[self.column]) for point in self.points)
        grid: dict[tuple[Any, ...], dict[str, tuple[str, str]]] = {}
        for point in self.points:
            key = (point.published, *(str(point.labels.get(label, "")) for label in self.rows))
            grid.setdefault(key, {})[str(point.labels[self.column])] = _cell(point)
        rows = [
            [(label, "") for label in key[1:]] + [cells.get(c, ("", "")) for c in columns]
            for key, cells in grid.items()
        ]
        return Table([*self.rows, *columns], rows, len(self.rows), [key[0] for key in grid])


def distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def _cell(point: Point) -> tuple[str, str]:
    if (figure := point.value) is None or isinstance(figure, str):
        return MISSING if figure is None else figure, ""
    if isinstance(figure, int):
        return f"{figure:,}", ""
    if point.published:
        return f"{figure.value:.6g}", ""
    if figure.low is None or figure.high is None or figure.low == figure.high:
        return _number(figure.value), ""
    return _number(figure.value), f"({_number(figure.low)} to {_number(figure.high)})"


def _number(value: float) -> str:
    size = abs(value)
    if size >= 1e6 or 0 < size < 0.01:
        return f"{value:.2e}"
    return f"{value:.{3 if size < 10 else 2 if size < 100 else 1 if size < 1000 else 0}f}"
