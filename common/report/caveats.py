"""What a reader must know about a score. Every exhibit of scores says it, in every format."""

from collections import defaultdict
from collections.abc import Iterable

from common.report.exhibit import Exhibit, distinct
from common.report.runs import Run
from common.runs.results import Row, notes_of
from common.tasks.ruler import comparability_note

COUNTS = ("cut", "skipped", "overflowed")


def add_caveats(exhibit: Exhibit, shown: Iterable[tuple[Run, Row]]) -> None:
    """Add the caveats of the rows that an exhibit shows, and say to which of them each applies."""
    pairs, applies_to = list(shown), defaultdict(list)
    for run, row in pairs:
        for sentence in caveats_of(row):
            applies_to[sentence].append((run, row))
        if is_modified(row):  # it must not pass for the benchmark's own task
            exhibit.names[row["task"]] = row["task"]
    sentences = (_subject(own, pairs) + sentence for sentence, own in applies_to.items())
    exhibit.caveat = " ".join(filter(None, [exhibit.caveat, *sentences]))


def caveats_of(row: Row) -> list[str]:
    cut = [f"{row['cut']:,} of {row['n']:,} prompts were truncated."] if row.get("cut") else []
    return [*notes_of(row), *cut]


def is_modified(row: Row) -> bool:
    """Return whether a row's task has the name of one of RULER's, but other settings."""
    return bool(comparability_note([{"settings": {}} | row]))


def _subject(own: list[tuple[Run, Row]], every: list[tuple[Run, Row]]) -> str:
    """Return `For tasks; methods; lengths; runs: `, with only the parts that single out `own`."""
    parts = []
    for label in (
        lambda _, row: row["task"],
        lambda _, row: row.get("method"),
        lambda _, row: f"{row['length']:,} tokens" if row.get("length") else None,
        lambda run, _: run.name,
    ):
        names = distinct(label(*pair) for pair in own)
        if len(narrowed := [pair for pair in every if label(*pair) in names]) < len(every):
            parts.append(", ".join(filter(None, names)))
        every = narrowed
    return f"For {'; '.join(parts)}: " if (parts := list(filter(None, parts))) else ""
