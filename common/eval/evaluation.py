"""Scoring examples in batches and across ranks, so that an interrupted evaluation resumes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from common.base.terminal import progress_bar
from common.errors import UserError, first_line
from common.eval.intervals import Estimate
from common.eval.ranks import Ranks
from common.runs.folder import RunFolder
from common.runs.results import COUNTED, STATE_BYTES, Results, Row
from common.tasks.ruler import comparability_note


class Output(NamedTuple):
    method: str
    length: int | None = None


@dataclass(frozen=True)
class Cell:
    """The examples of a task that are scored together.

    Args:
        outputs: each gets a sample per example, and its own rows.
        settings: all else that the scores depend on. Samples are reused only if these agree.
        score: the examples' indices -> for each example, a sample with `scores` per output.
        summarize: an output's samples -> the metrics that no single example has a score for.
        skipped: how many rows of the task's data could not be used.
        sort_key: an example's index -> its place in the order of scoring. By default, the index.
    """

    task: str
    outputs: list[Output]
    settings: Row
    count: int
    batch: int
    score: Callable[[list[int]], list[list[Row]]]
    summarize: Callable[[list[Row]], dict[str, Estimate]] = field(default=lambda _: {})
    skipped: int = 0
    sort_key: Callable[[int], tuple[int, str]] | None = None


@dataclass(frozen=True)
class Summary:
    """Metrics that follow from the rows of the cells before it, such as a mean over tasks."""

    task: str
    method: str
    settings: Row
    summarize: Callable[[list[Row]], dict[str, Estimate]]


def open_results(out: str) -> Results:
    """Return the results in `out`, after checking that they are readable and `out` is writable."""
    folder = RunFolder(out)
    folder.require_writable()
    results = Results(folder.path)
    results.rows()
    return results


def evaluate(cells: Sequence[Cell | Summary], results: Results, ranks: Ranks) -> None:
    """Score what `results` lacks, store the rows, and print them."""
    rank, size = ranks.launch()
    shown: list[Row] = []
    for cell in cells:
        try:
            if isinstance(cell, Cell):
                shown += _evaluate_cell(cell, results, ranks, rank, size)
            elif rank == 0 and (metrics := cell.summarize(shown)):
                added = results.add(cell.task, cell.method, None, [], cell.settings, metrics)
                print(describe(added), flush=True)
        except OSError as error:
            raise UserError(
                f"The results in {results.folder} cannot be written: {first_line(error)}.",
                "Free some space, and run the command again. Finished scores are kept.",
            ) from None
    ranks.from_first(None)  # so that no rank goes on to read results that are not yet stored
    if any(row["low"] is not None for row in shown):
        print("Parentheses give 95% intervals. n counts the examples or repeats.", file=sys.stderr)
    if note := comparability_note(shown):
        print(note)


def _evaluate_cell(cell: Cell, results: Results, ranks: Ranks, rank: int, size: int) -> list[Row]:
    # Only rank 0 looks, as the others are about to add to the same files.
    outputs = cell.outputs if rank == 0 else []
    saved = [results.saved(cell.task, *output, cell.settings) for output in outputs]
    missing = ranks.from_first([i for i in range(cell.count) if any(i not in s for s in saved)])
    missing.sort(key=cell.sort_key)
    batch = min(cell.batch, max(1, -(-len(missing) // size)))
    batches = [missing[i : i + batch] for i in range(0, len(missing), batch)][rank::size]
    scored: list[list[Row]] = [[] for _ in cell.outputs]
    length = cell.outputs[-1].length
    with progress_bar(
        cell.task + (f" at {length}" if length else ""),
        total=cell.count,
        initial=cell.count - len(missing),
        unit="example",
        leave=False,
        delay=2,
        disable=rank > 0,
    ) as progress:
        for indices in batches:
            by_output = zip(*cell.score(indices), strict=True)
            for output, ours, samples in zip(cell.outputs, scored, by_output, strict=True):
                new = [{"id": i} | sample for i, sample in zip(indices, samples, strict=True)]
                results.keep(cell.task, *output, new, cell.settings, rank)
                ours += new
            progress.update(min(len(indices) * size, cell.count - progress.n))
    everyone, rows = ranks.gather(scored), []
    for number, (output, by_id) in enumerate(zip(outputs, saved, strict=True)):
        by_id |= {sample["id"]: sample for theirs in everyone for sample in theirs[number]}
        ordered = [by_id[index] for index in range(cell.count)]
        others = cell.summarize(ordered)
        added = results.add(cell.task, *output, ordered, cell.settings, others, cell.skipped)
        print(describe(added), flush=True)
        if len(by_id) > cell.count:
            print(f"The predictions of all {len(by_id)} examples so far are kept.", file=sys.stderr)
        rows += added
    return rows


def describe(rows: list[Row]) -> str:
    """Return one line for the metrics of one task, method and length."""
    first = rows[0]
    figures = [_with_interval(row) + f" of {row['n']}" * (row["n"] < first["n"]) for row in rows]
    figures += [f"[{first[fact]} of {first['n']} {fact}]" for fact in COUNTED if first.get(fact)]
    figures += [f"[{first['skipped']} skipped]"] if first.get("skipped") else []
    figures += [f"[part {part}]"] if (part := first["settings"].get("part")) else []
    figures += ["[a generated stand-in]"] if first["settings"].get("stand_in") else []
    figures += [f"[keeps {first[STATE_BYTES]:,} bytes]"] if STATE_BYTES in first else []
    figures += [f"n={first['n']}"]
    length = f"{first['length']:>7} tokens" if first["length"] else ""
    return f"{first['task']:<16}{length:<14}  {first['method']:<9} {'  '.join(figures)}"


def _with_interval(row: Row) -> str:
    interval = "" if row["low"] is None else f" ({_digits(row['low'])} to {_digits(row['high'])})"
    return f"{row['metric']} {_digits(row['value'])}{interval}"


def _digits(value: float) -> str:
    """Return four significant digits, with trailing zeros, so that columns line up."""
    return f"{value:#.4g}".removesuffix(".")
