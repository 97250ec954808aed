"""Helpers for both exports' model cards. Cards get published, so they omit local paths."""

import os
from contextlib import suppress
from pathlib import Path

from common.run_folder import RunFolder

CARD_FILE = "README.md"


def run_of(model: Path) -> RunFolder | None:
    """Return the run that trained the model in a folder. An export has none, even inside one."""
    folder = Path(os.path.abspath(model))  # noqa: PTH100, as `resolve` would follow a linked model/
    run = RunFolder(folder.parent)
    return run if folder == run.model and run.record() else None


def table_rows(export: Path) -> list[list[str]]:
    """Return the cells of the tables in an export's card, its only record of the run."""
    lines = []
    with suppress(OSError):
        lines = (export / CARD_FILE).read_text("utf-8", errors="replace").splitlines()
    rows = (line.strip().strip("|") for line in lines if line.startswith("| "))
    return [[cell.strip() for cell in row.split("|")] for row in rows]


def table_lines(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
