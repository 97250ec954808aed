"""An exhibit as a PDF and a PNG. Its title, scale and caveats are left to the caption."""

import io
import math
import textwrap
import warnings
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, NullLocator

from common.config.values import Values
from common.report.exhibit import Exhibit, Plot, Point, distinct, seeds_of
from common.report.panels import MOST_TICKS, Panels, Series, numbers, zoomed_range
from common.report.words import capitalized, in_sentence, value_text, value_words

DPI = 300
STYLE: Any = {
    "text.parse_math": False,  # a run's name may hold dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # conferences refuse the default, Type 3
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.handlelength": 2.6,
}
# No dates or versions, so that the same results give the same bytes.
METADATA: Values = {
    "png": {"Software": None},
    "pdf": {"Creator": None, "Producer": None, "CreationDate": None},
}
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
CONTROL_COLOUR, CONTROL_ALPHA = "#555555", 0.4
MARKERS = "os^Dv<>P"
DASHES = ("-", "--", "-.", (0, (1, 1)))


def images(exhibit: Exhibit, formats: Sequence[str] = ("png", "pdf")) -> dict[str, bytes]:
    """Return the plot by format, or nothing if there is nothing to draw."""
    if (panels := Panels.of(exhibit)) is None:
        return {}
    files = {}
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # glyphs that the font lacks, and the like
        figure = _figure(exhibit, panels)
        for name in formats:
            figure.savefig(file := io.BytesIO(), format=name, dpi=DPI, metadata=METADATA[name])
            figure.set_layout_engine(None)  # one layout serves every format
            files[name] = file.getvalue()
    return files


def _figure(exhibit: Exhibit, panels: Panels) -> Figure:
    """Up to nine panels fit a paper's text width at their own size."""
    plot, count = panels.plot, len(panels.shown)
    across = count if count <= 3 else 2 if count == 4 else 3 if count <= 9 else 4
    down, width = math.ceil(count / across), (3.4, 5.5, 6.5, 8.6)[across - 1]
    legend = panels.series if plot.kind != "heat" and len(panels.series) > 1 else []
    longest = max((len(series.name) for series in legend), default=0)
    width = max(width, 0.7 + 0.065 * longest)
    per_line = max(1, min(len(legend), int(width / (0.65 + 0.06 * longest))))
    height = (2.4 if count == 1 else 2.1 if count <= 12 else 1.6) * down
    figure = Figure(
        (width, height + 0.17 * math.ceil(len(legend) / per_line)), DPI, layout="constrained"
    )
    handles: dict[str, Line2D] = {}
    axes_of: dict[Hashable, Axes] = {}
    for number, (panel, points) in enumerate(panels.shown.items(), 1):
        x, y = (axes_of.get(same[0]) for same in (panels.sharing_x(panel), panels.sharing_y(panel)))
        axes = axes_of[panel] = figure.add_subplot(down, across, number, sharex=x, sharey=y)
        _name_axes(axes, exhibit, plot, panel, round(width / across * 13))
        if plot.kind == "heat":
            image = _heat(axes, exhibit, plot, points)
        else:
            handles |= _marks(axes, panels, panel, width / across)
    for number, (left, panel) in enumerate(pairwise(panels.shown), 1):
        if number % across and left in panels.sharing_y(panel):
            axes_of[panel].tick_params(which="both", labelleft=False)
            axes_of[panel].set_ylabel("")
    if plot.kind == "heat":
        label = capitalized(value_words(plot.y))
        figure.colorbar(image, ax=figure.axes, label=label, shrink=min(1, 2 / down))
    elif names := [series.name for series in legend if series.name in handles]:
        place: Values = {"loc": "outside lower center", "ncols": per_line, "frameon": False}
        figure.legend([handles[name] for name in names], names, **place)
    return figure


def _name_axes(axes: Axes, exhibit: Exhibit, plot: Plot, panel: Hashable, columns: int) -> None:
    """Label the axes. If the plot names no y axis, the panel's title is used for it."""
    title = exhibit.shown(plot.panel, panel)
    y = exhibit.units.get(str(panel)) or capitalized(value_words(plot.y))
    if not y:
        title, y = "", title
    x = exhibit.heading("position" if panel in plot.by_position else plot.x)
    x += f" ({in_sentence(exhibit.heading(plot.below_x))})" if plot.below_x else ""
    axes.set_title(textwrap.fill(title, columns) if title != y else "")
    axes.set_xlabel(textwrap.fill(x, columns))
    axes.set_ylabel(textwrap.fill(y, 30))


def _marks(axes: Axes, panels: Panels, panel: Hashable, inches: float) -> dict[str, Line2D]:
    plot, points, handles = panels.plot_of(panel), panels.shown[panel], {}
    places = panels.places(panel)
    present = [(s, own) for s in panels.series if (own := panels.points_of(s, points))]
    for series, own in present:
        style = _style(series, plot)
        if plot.kind == "curves":
            handles[series.name] = _curves(axes, panels, own, style)
            continue
        own = panels.means(own)
        # Series step aside for each other, so that their seeds and bars can be told apart.
        # On a line, none does so for a control.
        peers = [s for s, _ in present if s.is_control == series.is_control or plot.kind == "dots"]
        shift = (peers.index(series) + 0.5) / len(peers) - 0.5
        colour, alpha = style["color"], style["alpha"]
        has_bars = any(numbers(point)[1] is not None for point in points) or plot.mean_over
        x = _positions(plot, places, own, shift if has_bars or plot.kind == "dots" else 0)
        y, low, high = np.array(list(map(numbers, own)), float).T  # what is missing breaks the line
        if panels.has_bands(panel):
            axes.fill_between(x, low, high, color=colour, alpha=0.18 * alpha, lw=0, gid="bands")
        else:
            bars = np.nan_to_num([y - low, high - y]).clip(min=0)
            axes.errorbar(
                x, y, bars, fmt="none", ecolor=colour, elinewidth=0.7, alpha=alpha, gid="bars"
            )
        size, layer = (3, 2) if series.is_control else (4, 3)
        marks: Values = {"markersize": size * (len(x) <= 20), "zorder": layer}
        (handles[series.name],) = axes.plot(x, y, **style, **marks)
        seeds = [(at, seed) for at, p in zip(x, own, strict=True) for seed in seeds_of(p.value)]
        if seeds:
            beside = mpl.transforms.offset_copy(
                axes.transData, axes.get_figure(root=True), 4, units="points"
            )
            dots: Values = {"marker": "o", "markersize": 2.4, "markeredgewidth": 0, "gid": "seeds"}
            axes.plot(*zip(*seeds, strict=True), " ", color=colour, alpha=0.6 * alpha, **dots)
            axes.lines[-1].set_transform(beside)
    _scale_axes(axes, plot, places, points, inches)
    return handles


def _style(series: Series, plot: Plot) -> Values:
    rounds, colour = divmod(series.colour or 0, len(COLOURS))
    variant = series.variant + rounds
    dashes = ":" if series.published else DASHES[variant % len(DASHES)]
    return {
        "color": CONTROL_COLOUR if series.colour is None else COLOURS[colour],
        "alpha": CONTROL_ALPHA if series.is_control else 1.0,
        "linestyle": "" if plot.kind == "dots" else dashes,
        "linewidth": 0.8 if series.is_control else 1.1,
        "marker": "" if plot.kind == "curves" else MARKERS[series.marker % len(MARKERS)],
        "markerfacecolor": "white" if series.published else None,
    }


def _positions(plot: Plot, places: list[float], points: list[Point], shift: float) -> list[float]:
    values = [point.labels[plot.x] for point in points]
    if plot.kind == "dots":
        return [places.index(value) + 0.7 * shift for value in values]
    shift *= 0.1 * (len(places) <= MOST_TICKS)
    if plot.log_x:
        return [value * (max(places) / min(places)) ** shift for value in values]
    return [value + (max(places) - min(places)) * shift for value in values]


def _curves(axes: Axes, panels: Panels, points: list[Point], style: Values) -> Line2D:
    """Draw the mean of the runs, and each of them faintly if there are several."""

    def line(own: list[Point], **changes: Any) -> Line2D:
        x, y = [p.labels[panels.plot.x] for p in own], np.array([numbers(p)[0] for p in own], float)
        alone: Values = {"marker": "o", "markersize": 3} if len(own) == 1 else {}
        return axes.plot(x, y, **style | alone | changes)[0]

    runs = panels.runs(points)
    for own in runs if len(runs) > 1 else ():
        line(own, linewidth=0.5, alpha=0.3, gid="seeds")
    return line([point for point in panels.means(points) if point.value], zorder=3)


def _scale_axes(
    axes: Axes, plot: Plot, places: list[float], points: list[Point], inches: float
) -> None:
    axes.grid(alpha=0.25, linewidth=0.5, axis="y" if plot.kind == "dots" else "both")
    plain = FuncFormatter(lambda value, _: f"{value:,.10g}")
    if plot.kind == "dots":
        below = {p.labels[plot.x]: p.labels.get(plot.below_x or "", "") for p in points}
        ticks = [
            value_text(place) + (f"\n({value_text(below[place])})" if below[place] != "" else "")
            for place in places
        ]
        _set_ticks(axes, range(len(places)), ticks, inches)
        axes.set_xlim(-0.5, len(places) - 0.5)
    else:
        if plot.log_x:
            axes.set_xscale("log", base=2 if all(isinstance(p, int) for p in places) else 10)
            axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(plain)
        if plot.kind == "lines" and len(places) <= MOST_TICKS:
            _set_ticks(axes, sorted(places), _tick_texts(sorted(places)), inches)
        elif plot.by_position and not plot.log_x:
            axes.set_xticks([max(places) * quarter // 4 for quarter in range(5)])
        elif not plot.log_x:
            whole = all(isinstance(place, int) for place in places)
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=whole, steps=[1, 2, 5, 10]))
    if limits := zoomed_range(plot, points):
        axes.set_ylim(limits)
    if plot.log_y:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(plain)
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter(plain if high < 10 * low else NullFormatter())
    if plot.zero_line:
        axes.axhline(0, color="black", linewidth=0.6)


def _tick_texts(places: list[float]) -> list[str]:
    if all(isinstance(place, int) and place and place % 1024 == 0 for place in places):
        return [f"{place // 1024}K" for place in places]
    return list(map(value_text, places))


def _set_ticks(axes: Axes, at: Sequence[float], texts: list[str], inches: float) -> None:
    widest = max(len(line) for text in texts for line in text.split("\n"))
    if (widest + 0.5) * len(texts) * 0.066 <= inches - 0.55:
        axes.set_xticks(at, texts)
    else:
        tilt: Values = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(at, [text.replace("\n", " ") for text in texts], **tilt)


def _heat(axes: Axes, exhibit: Exhibit, plot: Plot, points: list[Point]) -> AxesImage:
    xs = sorted({point.labels[plot.x] for point in points})
    ys = distinct(point.labels[plot.series[0]] for point in points)
    grid = np.full((len(ys), len(xs)), np.nan)
    for point in points:
        cell = ys.index(point.labels[plot.series[0]]), xs.index(point.labels[plot.x])
        grid[cell] = numbers(point)[0]
    _set_ticks(axes, range(len(xs)), _tick_texts(xs), 2)
    axes.set_yticks(range(len(ys)), map(str, ys))
    axes.set_ylabel(exhibit.heading(plot.series[0]))
    colours = mpl.colormaps["viridis"].with_extremes(bad="lightgrey")
    return axes.imshow(grid, colours, vmin=0, vmax=1, aspect="auto")
