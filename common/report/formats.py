"""Exhibits as HTML, Markdown and CSV. Names and predictions are escaped in each format."""

import base64
import csv
import io
import re
from importlib import resources

import jinja2

from common.base.markdown import escaped, printable
from common.eval.intervals import Estimate
from common.report.captions import plot_key, table_key
from common.report.exhibit import MISSING, Exhibit, Table, distinct

PREFACE = (
    "Each table and plot is also in this folder as CSV and LaTeX, and each plot as PDF and PNG."
)
SCREEN_SHARE = 0.5  # CSS pixels per pixel of a plot, which keeps it sharp on a dense screen


def as_html(title: str, exhibits: list[Exhibit], plots: dict[str, bytes]) -> str:
    template = (resources.files("common.report") / "page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_printable)
    return environment.from_string(template).render(
        title=title,
        preface=PREFACE,
        shared_scale=_shared_scale(exhibits),
        exhibits=exhibits,
        images={name: base64.b64encode(png).decode() for name, png in plots.items()},
        # Bytes 16 to 20 of a PNG hold its width.
        widths={n: round(SCREEN_SHARE * int.from_bytes(png[16:20])) for n, png in plots.items()},
        missing=MISSING,
        plot_key=plot_key,
        table_key=table_key,
    )


def as_markdown(title: str, exhibits: list[Exhibit], plots: dict[str, bytes]) -> str:
    shared_scale = _shared_scale(exhibits)
    parts = [f"# {escaped(title)}", escaped(shared_scale), PREFACE]
    for exhibit in exhibits:
        caption = exhibit.note if shared_scale else exhibit.caption
        parts += [f"## {escaped(exhibit.title)}", escaped(caption)]
        if exhibit.name in plots:
            parts += [f"![{escaped(exhibit.title)}]({exhibit.name}.png)", plot_key(exhibit)]
        if table := exhibit.table():
            parts += [_markdown_table(table), table_key(exhibit, table)]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_csv(exhibit: Exhibit) -> str:
    """One line per point, with all its digits.

    `value` may be a word, such as `missing`. `number` repeats it only if it is numeric.
    """
    labels = distinct(label for point in exhibit.points for label in point.labels)
    labels = [label for label in labels if label != "n"]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    columns = [*labels, *Estimate._fields, "published", "scale", "number", "note"]
    writer.writerow(map(_inert, columns))
    for point in exhibit.points:
        value = MISSING if point.value is None else point.value
        figure: list[object] = (
            list(value) if isinstance(value, Estimate) else [value, None, None, None]
        )
        figure[3] = None if point.published else figure[3]
        own = [point.labels.get(label) for label in labels]
        scale = "" if point.published else exhibit.scale
        number = None if isinstance(value, str) else figure[0]
        writer.writerow(map(_inert, [*own, *figure, point.published, scale, number, exhibit.note]))
    return file.getvalue()


def _shared_scale(exhibits: list[Exhibit]) -> str:
    """Return the scale if it is the same everywhere, so that a page can give it once."""
    scales = {exhibit.scale for exhibit in exhibits if exhibit.scale}
    return scales.pop() if len(scales) == 1 else ""


def _markdown_table(table: Table) -> str:
    def cell(row: int, column: int) -> str:
        text, ends = map(escaped, table.rows[row][column])
        return f"{f'**{text}**' if (row, column) in table.best else text} {ends}".strip()

    columns = range(len(table.header))
    header = f"| {' | '.join(map(escaped, table.header))} |"
    rule = "".join("|--:" if column in table.numeric else "|---" for column in columns) + "|"
    rows = [f"| {' | '.join(cell(r, c) for c in columns)} |" for r in range(len(table.rows))]
    return "\n".join([header, rule, *rows])


def _printable(value: object) -> object:
    return printable(value) if isinstance(value, str) else value


def _inert(value: object) -> object:
    """Escape text that a spreadsheet would run as a formula."""
    text = _printable(value)
    return f"'{text}" if isinstance(text, str) and re.match(r"\s*[=+\-@]|\t", text) else text
