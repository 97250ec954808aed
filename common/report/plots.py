"""An exhibit as a PNG."""

import io
import math
import textwrap
import warnings
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from common.eval.intervals import Estimate
from common.report.exhibit import Exhibit, Plot, Point, distinct

MOST_PANELS = 24
STYLE: Any = {
    "text.parse_math": False,  # a run's name may hold dollar signs
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MARKERS = "os^Dv"


def draw(exhibit: Exhibit) -> bytes | None:
    """Return the plot, unless there is none or nothing to draw on it."""
    if (plot := exhibit.plot) is None:
        return None
    points = [p for p in exhibit.points if plot.published or not p.published]
    points = [p for p in points if not plot.only or p.labels[plot.only[0]] == plot.only[1]]
    points = [p for p in points if p.labels.get(plot.without[0]) not in plot.without[1]]
    if not any(isinstance(point.value, Estimate) for point in points):
        return None
    panels = distinct(point.labels.get(plot.panel or "", "") for point in points)
    title = exhibit.title
    if len(panels) > MOST_PANELS:
        title += f" (the first {MOST_PANELS} of {len(panels)}; the CSV file has all)"
    panels, series = panels[:MOST_PANELS], distinct(_series(plot, point) for point in points)
    across = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3 + (len(panels) > 9)
    down, width = math.ceil(len(panels) / across), max(6.0, 3.4 * across)
    per_line = max(1, int(width / (0.6 + 0.075 * max(map(len, series)))))
    legend = math.ceil(len(series) / per_line) if plot.kind != "heat" and any(series) else 0
    heading = "\n".join([title, *textwrap.wrap(exhibit.scale, int(width * 13))])
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # glyphs that the font lacks, and the like
        figure = Figure((width, 2.7 * down + 0.7 + 0.19 * legend), layout="constrained")
        figure.suptitle(heading, fontsize=9)
        handles: dict[str, Any] = {}
        for number, panel in enumerate(panels, 1):
            axes = figure.add_subplot(down, across, number, xlabel=plot.x)
            axes.set_title(textwrap.fill(str(panel), 42))
            own = [point for point in points if point.labels.get(plot.panel or "", "") == panel]
            if plot.kind == "heat":
                image = _heat(axes, plot, own)
            else:
                handles |= _marks(axes, plot, own, series)
        if plot.kind == "heat":
            figure.colorbar(image, ax=figure.axes, label=plot.y, shrink=min(1, 2 / down))
        elif legend:
            names = [name for name in series if name in handles]
            place: Any = {"loc": "outside lower center", "ncols": per_line, "frameon": False}
            figure.legend([handles[name] for name in names], names, **place)
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=100, metadata={"Software": None})
    return file.getvalue()


def _series(plot: Plot, point: Point) -> str:
    """A number says little without the name of its label."""
    labels = [(key, point.labels.get(key, "")) for key in plot.series]
    parts = [value if isinstance(value, str) else f"{key}={value}" for key, value in labels]
    text = ", ".join(filter(None, parts))
    return f"{text} (published)".strip() if point.published and "published" not in text else text


def _marks(axes: Any, plot: Plot, points: list[Point], series: list[str]) -> dict[str, Any]:
    places = distinct(point.labels[plot.x] for point in points)
    present, handles = distinct(_series(plot, point) for point in points), {}
    for order, name in enumerate(present):
        own = [point for point in points if _series(plot, point) == name]
        if plot.kind == "lines":
            own.sort(key=lambda point: point.labels[plot.x])
            x = [point.labels[plot.x] for point in own]
        else:
            shift = 0.7 * ((order + 0.5) / len(present) - 0.5)
            x = [places.index(point.labels[plot.x]) + shift for point in own]
        # What is missing breaks the line.
        y, low, high = np.array([_numbers(point) for point in own], float).T
        number, is_published = series.index(name), own[0].published
        handles[name] = axes.errorbar(
            x,
            y,
            np.nan_to_num([y - low, high - y]).clip(min=0),
            color=f"C{number % 10}",
            linestyle=""
            if plot.kind == "dots"
            else ":"
            if is_published
            else ("-", "--")[number // 10 % 2],
            marker=MARKERS[number // 10 % len(MARKERS)] if len(x) <= 20 else "",
            markerfacecolor="white" if is_published else None,
            markersize=4,
            linewidth=1.2,
            elinewidth=0.7,
        )
    axes.set_ylabel(plot.y)
    axes.grid(alpha=0.25)
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    if plot.kind == "dots":
        tilt = {"rotation": 30, "ha": "right"} if len("".join(map(str, places))) > 32 else {}
        axes.set_xticks(range(len(places)), map(str, places), **tilt)
        axes.set_xlim(-0.5, len(places) - 0.5)
    elif plot.log_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(plain)
        if len(places) <= 6:
            axes.set_xticks(places)
    if plot.log_y:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(plain)
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter(plain if high < 10 * low else NullFormatter())
    if plot.zero_line:
        axes.axhline(0, color="black", linewidth=0.8)
    return handles


def _heat(axes: Any, plot: Plot, points: list[Point]) -> Any:
    xs = sorted({point.labels[plot.x] for point in points})
    ys = distinct(point.labels[plot.series[0]] for point in points)
    grid = np.full((len(ys), len(xs)), np.nan)
    for point in points:
        cell = ys.index(point.labels[plot.series[0]]), xs.index(point.labels[plot.x])
        grid[cell] = _numbers(point)[0]
    axes.set_xticks(range(len(xs)), map(str, xs))
    axes.set_yticks(range(len(ys)), map(str, ys))
    axes.set_ylabel(plot.series[0])
    colours = mpl.colormaps["viridis"].with_extremes(bad="lightgrey")
    return axes.imshow(grid, colours, vmin=0, vmax=1, aspect="auto")


def _numbers(point: Point) -> tuple[float | None, ...]:
    return point.value[:3] if isinstance(point.value, Estimate) else (None, None, None)
