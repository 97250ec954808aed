"""Markdown in which a user's names and a model's output stay text."""

import re


def printable(text: str) -> str:
    """A small model's output is full of control characters."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def escaped(text: str) -> str:
    """Return `text` on one line, with nothing that Markdown or HTML would act on."""
    plain = " ".join(printable(text).split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def table_lines(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def table_rows(text: str) -> list[list[str]]:
    """Return the cells of all tables in `text`, still escaped."""
    rows = (line.strip()[1:].removesuffix("|") for line in text.splitlines() if line[:2] == "| ")
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", row)] for row in rows]
