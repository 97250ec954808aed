"""Exhibits as text. Whatever a name or a prediction holds stays text in each format."""

import base64
import csv
import io
import re
from importlib import resources
from typing import Any

import jinja2

from common.eval.intervals import Estimate
from common.report.exhibit import MISSING, Exhibit, distinct

PREFACE = "Figures in brackets are 95% intervals. Rows marked published are the papers', not ours."
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line break, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
}


def as_html(title: str, exhibits: list[Exhibit], plots: dict[str, bytes]) -> str:
    template = (resources.files("common.report") / "page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_printable)
    images = {name: base64.b64encode(png).decode() for name, png in plots.items()}
    return environment.from_string(template).render(
        title=title, preface=PREFACE, exhibits=exhibits, images=images, missing=MISSING
    )


def as_markdown(title: str, exhibits: list[Exhibit], plots: dict[str, bytes]) -> str:
    lines = [f"# {_markdown(title)}", "", PREFACE]
    for exhibit in exhibits:
        lines += ["", f"## {_markdown(exhibit.title)}", "", _markdown(exhibit.caption)]
        if exhibit.name in plots:
            lines += ["", f"![{_markdown(exhibit.title)}]({exhibit.name}.png)"]
        if table := exhibit.table():
            rows = [table.header, *([" ".join(cell) for cell in row] for row in table.rows)]
            written = [f"| {' | '.join(map(_markdown, row))} |" for row in rows]
            lines += ["", written[0], "|---" * len(table.header) + "|", *written[1:]]
    return "\n".join(lines) + "\n"


def as_csv(exhibit: Exhibit) -> str:
    """One line per point, with all its digits."""
    labels = distinct(label for point in exhibit.points for label in point.labels)
    labels = [label for label in labels if label != "n"]
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_inert, [*labels, *Estimate._fields, "published", "scale"]))
    for point in exhibit.points:
        value = MISSING if point.value is None else point.value
        figure: list[Any] = (
            list(value) if isinstance(value, Estimate) else [value, None, None, None]
        )
        figure[3] = None if point.published else figure[3]
        own = [point.labels.get(label) for label in labels]
        scale = "" if point.published else exhibit.scale
        writer.writerow(map(_inert, [*own, *figure, point.published, scale]))
    return file.getvalue()


def as_latex(exhibit: Exhibit, has_plot: bool) -> str:
    """A table, or else a figure. It needs the packages booktabs and graphicx."""
    caption = rf"\caption{{{_latex(f'{exhibit.title}. {exhibit.caption}')}}}"
    if (table := exhibit.table()) is None:
        image = (
            rf"\includegraphics[width=\linewidth]{{{exhibit.name}.png}}" if has_plot else MISSING
        )
        return "\n".join([r"\begin{figure}", image, caption, r"\end{figure}", ""])
    rows = [
        " & ".join(_latex(text) + (rf" {{\tiny {ends}}}" if ends else "") for text, ends in row)
        for row in table.rows
    ]
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    lines = [
        r"\begin{table}",
        caption,
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
    ]
    lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    lines += [" & ".join(map(_latex, table.header)) + r" \\", r"\midrule"]
    lines += [rf"{row} \\" for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _printable(value: Any) -> Any:
    """A small model's output is full of control characters."""
    if not isinstance(value, str):
        return value
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", value)


def _markdown(text: str) -> str:
    plain = " ".join(_printable(text).split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def _latex(text: str) -> str:
    plain = " ".join(_printable(text).replace("\ufffd", "?").split())
    return "".join(LATEX.get(character, character) for character in plain)


def _inert(value: Any) -> Any:
    """A spreadsheet would run a text that begins like a formula."""
    text = _printable(value)
    return f"'{text}" if isinstance(text, str) and re.match(r"\s*[=+\-@]|\t", text) else text
