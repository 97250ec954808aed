"""What a plot shows: an exhibit's points, sorted into panels and series."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from common.eval.intervals import Estimate
from common.report.exhibit import Exhibit, Plot, Point, distinct
from common.report.runs import across
from common.report.words import CONTROLS, setting

MOST_PANELS = 24
MOST_VARIANTS = 4
MOST_TICKS = 8
WARM_UP = 0.1  # losses in this first fraction of the steps may lie above the y-axis range


class Series(NamedTuple):
    name: str
    key: tuple[Hashable, ...]
    published: bool
    is_control: bool
    colour: int | None  # None for a control that belongs to no other series
    variant: int  # which dashes
    marker: int


class Panels:
    """An exhibit's points, grouped for plotting.

    Attributes:
        shown: the points of each panel that is drawn.
        count: the number of panels, of which at most `MOST_PANELS` are drawn.
    """

    def __init__(self, exhibit: Exhibit, plot: Plot, points: list[Point]) -> None:
        panels = _grouped(points, plot.panel)
        self.plot, self.count = plot, len(panels)
        self.shown = dict(list(panels.items())[:MOST_PANELS])
        self.series = self._series(exhibit, points)
        self._quantities = exhibit.quantities

    @classmethod
    def of(cls, exhibit: Exhibit) -> "Panels | None":
        """Return None if the exhibit has no plot, or nothing to draw on it."""
        if (plot := exhibit.plot) is None:
            return None
        points = [p for p in exhibit.points if plot.published or not p.published]
        points = [p for p in points if not plot.only or p.labels[plot.only[0]] == plot.only[1]]
        points = [p for p in points if p.labels.get(plot.without[0]) not in plot.without[1]]
        has_values = any(isinstance(point.value, Estimate) for point in points)
        return cls(exhibit, plot, points) if has_values else None

    def plot_of(self, panel: Hashable) -> Plot:
        return self.plot._replace(log_x=False) if panel in self.plot.by_position else self.plot

    def sharing_x(self, panel: Hashable) -> list[Hashable]:
        """Return the panels that have this one's x axis, itself among them."""
        if not self.plot.share_axes or self.plot.kind not in ("lines", "curves"):
            return [panel]
        by_position = self.plot.by_position
        return [each for each in self.shown if (each in by_position) == (panel in by_position)]

    def sharing_y(self, panel: Hashable) -> list[Hashable]:
        """The same for the y axis. A curve's range is fitted to its own later steps."""
        if not self.plot.share_axes or self.plot.kind not in ("lines", "dots"):
            return [panel]
        return [each for each in self.shown if self._quantity(each) == self._quantity(panel)]

    def places(self, panel: Hashable) -> list[Any]:
        """Return the values along a panel's x axis."""
        points = (point for each in self.sharing_x(panel) for point in self.shown[each])
        return distinct(point.labels[self.plot.x] for point in points)

    def has_bands(self, panel: Hashable) -> bool:
        """Return whether a panel's points are too close together for error bars."""
        plot = self.plot_of(panel)
        places = {point.labels[plot.x] for point in self.shown[panel]}
        return plot.kind == "lines" and not plot.log_x and len(places) > MOST_TICKS

    def points_of(self, series: Series, points: list[Point]) -> list[Point]:
        own = [p for p in points if (self._key(p), p.published) == (series.key, series.published)]
        return own if self.plot.kind == "dots" else sorted(own, key=lambda p: p.labels[self.plot.x])

    def runs(self, points: list[Point]) -> list[list[Point]]:
        return list(_grouped(points, self.plot.mean_over).values())

    def means(self, points: list[Point]) -> list[Point]:
        """Return one series' points, averaged over its runs. A place that one lacks is missing."""
        if self.plot.mean_over is None:
            return points
        count, means = len(self.runs(points)), []
        for own in _grouped(points, self.plot.x).values():
            values = [p.value if isinstance(p.value, Estimate) else None for p in own]
            values += [None] * (count - len(own))
            if self.plot.kind == "curves" and all(values):  # thousands of intervals, none drawn
                mean: Estimate | None = Estimate(sum(v.value for v in values if v) / len(values))
            else:
                mean = across(values)
            means.append(own[0]._replace(value=mean))
        return means

    def drawn(self) -> list[Point]:
        """Return the points as they are drawn, with means in place of their runs."""
        own = (self.points_of(s, points) for points in self.shown.values() for s in self.series)
        return [point for points in own for point in self.means(points)]

    def _key(self, point: Point) -> tuple[Hashable, ...]:
        return tuple(point.labels.get(label, "") for label in self.plot.series)

    def _quantity(self, panel: Hashable) -> Hashable:
        if self.plot.panel == "measure":
            return self._quantities.get(str(panel), panel)
        return self.plot.y or panel

    def _is_control(self, key: tuple[Hashable, ...]) -> bool:
        method = dict(zip(self.plot.series, key, strict=True)).get("method")
        return str(method).partition(",")[0] in CONTROLS  # its settings may follow

    def _series(self, exhibit: Exhibit, points: list[Point]) -> list[Series]:
        """In a grid of two labels, the first sets the colour and the second the dashes."""
        found = distinct((self._key(point), point.published) for point in points)
        found.sort(key=lambda each: self._is_control(each[0]))
        keys, labels = distinct(key for key, _ in found), self.plot.series
        varying = [i for i in range(len(labels)) if len({key[i] for key in keys}) > 1]
        split = varying[0] + 1 if varying else 0
        firsts, rests = distinct(k[:split] for k in keys), distinct(k[split:] for k in keys)
        is_grid = len(firsts) < len(keys) and len(rests) <= MOST_VARIANTS
        series: list[Series] = []
        for key, published in found:
            parts = [_part(exhibit, labels[i], key[i]) for i in varying or range(len(labels))]
            name = ", ".join(filter(None, parts))
            if published and "published" not in name:
                name = f"{name} (published)".strip()
            colour = firsts.index(key[:split]) if is_grid else keys.index(key)
            variant = rests.index(key[split:]) if is_grid else 0
            marker, is_control = variant if is_grid else colour, self._is_control(key)
            own = Series(name, key, published, is_control, colour, variant, marker)
            if is_control:
                own = own._replace(name=f"{name} (control)")
                if all(other.colour != colour for other in series):
                    own = own._replace(colour=None, variant=1 + sum(s.is_control for s in series))
            series.append(own)
        return series


def numbers(point: Point) -> tuple[float | None, ...]:
    """Return the value and the ends of its interval."""
    return point.value[:3] if isinstance(point.value, Estimate) else (None, None, None)


def zoomed_range(plot: Plot, points: list[Point]) -> tuple[float, float] | None:
    """Return the y range of the later steps, if the first losses lie outside it."""
    if plot.kind != "curves":
        return None
    steps, losses = np.array([(p.labels[plot.x], numbers(p)[0]) for p in points], float).T
    later = losses[(steps >= WARM_UP * steps.max()) & np.isfinite(losses)]
    if not len(later) or not (margin := 0.05 * np.ptp(later)):
        return None
    low, high = later.min() - margin, later.max() + margin
    return (low, high) if ((losses < low) | (losses > high)).any() else None


def _part(exhibit: Exhibit, label: str, value: Hashable) -> str:
    return (
        ""
        if value == ""
        else setting(label, exhibit.shown(label, value) if isinstance(value, str) else value)
    )


def _grouped(points: list[Point], label: str | None) -> dict[Hashable, list[Point]]:
    groups = defaultdict(list)
    for point in points:
        groups[point.labels.get(label or "", "")].append(point)
    return groups
