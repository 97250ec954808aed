"""Exhibits as LaTeX floats. They need the packages booktabs and graphicx, and any engine."""

import re
import textwrap

from common.base.markdown import printable
from common.report.captions import plot_key, table_key
from common.report.exhibit import MISSING, Exhibit, Table

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "…": r"\dots{}",
    "\ufffd": "?",
    # After a line break, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
}
# pdflatex stops at any other character.
BEYOND_LATIN = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]+")
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
# What a page holds in a small font. A larger table continues below and on further pages.
PAGE_CHARACTERS, PAGE_ROWS = 120, 36
HEADING_CHARACTERS, TEXT_CHARACTERS = 18, 45


def as_latex(exhibit: Exhibit, has_plot: bool) -> str:
    """A table, or else a figure."""
    if (table := exhibit.table()) is None:
        return figure_as_latex(exhibit, has_plot)
    pages: list[list[str]] = []
    room = 0
    for columns in _column_groups(table):
        for start in range(0, len(table.rows), PAGE_ROWS):
            rows = range(start, min(start + PAGE_ROWS, len(table.rows)))
            if len(rows) > room:
                pages.append([])
                room = PAGE_ROWS
            pages[-1] += [r"\par\medskip", *_tabular(table, rows, columns)]
            room -= len(rows) + 4  # for its heading
    lines = []
    for number, page in enumerate(pages):
        heading = [_caption(exhibit, table_key(exhibit, table)), rf"\label{{tab:{exhibit.name}}}"]
        if number:
            continued = rf"\caption[]{{{escaped(exhibit.title)}, continued.}}"
            heading = [r"\addtocounter{table}{-1}", continued]
        lines += [r"\begin{table}[tp]", r"\centering", *heading, r"\small", *page, r"\end{table}"]
    return "\n".join([*lines, ""])


def figure_as_latex(exhibit: Exhibit, has_plot: bool = True) -> str:
    image = [SHRINK_TO_FIT, rf"\includegraphics{{{exhibit.name}.pdf}}}}"] if has_plot else [MISSING]
    below = [_caption(exhibit, plot_key(exhibit)), rf"\label{{fig:{exhibit.name}}}"]
    return "\n".join([r"\begin{figure}[tp]", r"\centering", *image, *below, r"\end{figure}", ""])


def escaped(text: str) -> str:
    """Return text that LaTeX prints as it is. pdflatex shows other scripts as code points."""

    def either_way(found: re.Match[str]) -> str:
        codes = "".join(f"(U+{ord(character):04X})" for character in found[0])
        return rf"\ifdefined\Umathchar{{}}{found[0]}\else{{}}{codes}\fi{{}}"

    plain = "".join(LATEX.get(c, c) for c in " ".join(printable(text).split()))
    return BEYOND_LATIN.sub(either_way, re.sub("-(?=-)", "-{}", plain))


def _caption(exhibit: Exhibit, key: str) -> str:
    text = " ".join([f"{exhibit.title}.", exhibit.note, key, exhibit.scale])
    return rf"\caption{{{escaped(text)}}}"


def _column_groups(table: Table) -> list[list[int]]:
    """Return groups of columns that each fit the page, and each begin with the rows' labels."""
    widths = [
        2 + max(min(len(name), HEADING_CHARACTERS), *(_width(row[i]) for row in table.rows))
        for i, name in enumerate(table.header)
    ]
    labels = list(range(table.labels))
    limit = max(PAGE_CHARACTERS, sum(widths[: table.labels]) + PAGE_CHARACTERS // 2)
    groups = [[*labels]]
    for column in range(table.labels, len(widths)):
        if groups[-1] != labels and sum(widths[i] for i in (*groups[-1], column)) > limit:
            groups.append([*labels])
        groups[-1].append(column)
    return groups


def _width(cell: tuple[str, str]) -> int:
    return min(len(cell[0]), TEXT_CHARACTERS) + round(0.8 * len(cell[1]))


def _tabular(table: Table, rows: range, columns: list[int]) -> list[str]:
    def alignment(column: int) -> str:
        is_prose = column >= table.labels and column not in table.numeric
        if is_prose and any(len(row[column][0]) > TEXT_CHARACTERS for row in table.rows):
            return rf"p{{{TEXT_CHARACTERS // 2}em}}"
        return "r" if column in table.numeric else "l"

    def heading(column: int) -> str:
        lines = textwrap.wrap(table.header[column], HEADING_CHARACTERS, break_long_words=False)
        stacked, side = r" \\ ".join(map(escaped, lines)), "r" if column in table.numeric else "l"
        if len(lines) < 2:
            return stacked
        return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}"

    def cell(row: int, column: int) -> str:
        text, ends = map(escaped, table.rows[row][column])
        if column in table.numeric:
            text, ends = (re.sub(r"(?<![\w}])-(?=\d)", "$-$", part) for part in (text, ends))
        text = rf"\textbf{{{text}}}" if (row, column) in table.best else text
        return rf"{text} {{\scriptsize {ends}}}" if ends else text

    return [
        SHRINK_TO_FIT,
        rf"\begin{{tabular}}{{{''.join(map(alignment, columns))}}}",
        r"\toprule",
        " & ".join(map(heading, columns)) + r" \\",
        r"\midrule",
        *(" & ".join(cell(row, column) for column in columns) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
