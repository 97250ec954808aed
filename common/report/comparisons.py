"""Exhibits across runs: whatever was swept, and Proteus against its base."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from common.eval.intervals import Estimate, over_seeds, paired
from common.eval.results import Row
from common.report.exhibit import Exhibit, Plot, distinct
from common.report.runs import Run, across, differing_keys, figure
from common.report.scores import CONTROLS, named_rows, task_label

BLOCKS, LOSS = "schedule.blocks", "val/loss"
LESSER_METRICS = ("strict", "byte_perplexity", "bits_per_byte")


def sweeps(runs: list[Run]) -> list[Exhibit]:
    """One exhibit per swept key. Runs that differ only in their seed are averaged."""
    keys = differing_keys(runs)
    swept = [key for key in keys if key != "seed"] or keys
    measures = {run: _measures(run) for run in runs}
    names = distinct(name for own in measures.values() for name in own)
    exhibits = []
    for key in swept:
        others = [other for other in swept if other != key]
        groups = _grouped(runs, [key, *others])
        values = [group[0] for group in groups]
        numeric = all(isinstance(v, int | float) and not isinstance(v, bool) for v in values)
        wide = numeric and min(values) > 0 and max(values) >= 4 * min(values)
        plot = Plot(key, tuple(others), "measure", kind="lines" if numeric else "dots", log_x=wide)
        note = "With several seeds the interval is over seeds; with one, over examples."
        name = "sweep-" + re.sub(r"[^\w.]", "_", key)
        exhibit = Exhibit(name, f"Sweep of {key}", note, (*others, key, "seeds"), "measure", plot)
        for group in sorted(groups, key=lambda g: (str(g[1:]), g[0] if numeric else str(g[0]))):
            members, labels = groups[group], dict(zip([key, *others], group, strict=True))
            for measure in (LOSS, *names):
                figures = [_figure(run, measures[run], measure) for run in members]
                exhibit.add(across(figures), **labels, seeds=len(members), measure=measure)
        exhibits.append(exhibit)
    return exhibits


def against_base(runs: list[Run]) -> Exhibit:
    note = (
        "Proteus less its base, between runs that differ only in their blocks. With several seeds "
        "the interval is over seeds. With one it is over the same examples, with McNemar's or a "
        "bootstrap's p, and says nothing of how training varies."
    )
    rows = ("runs", "blocks", "measure", "seeds")
    exhibit = Exhibit("paired", "Proteus against its base, paired by seed", note, rows, "figure")
    plot = Plot("blocks", ("runs",), "measure", "difference", "dots", zero_line=True)
    exhibit.plot = plot._replace(only=("figure", "difference"))
    bases = {_all_but(run, BLOCKS): run for run in runs if run.keys.get(BLOCKS) == 1}
    runs = [r for r in runs if r.keys.get(BLOCKS, 1) > 1 and _all_but(r, BLOCKS) in bases]
    others = [key for key in differing_keys(runs) if key not in ("seed", BLOCKS)]
    groups = _grouped(runs, [BLOCKS, *others])
    for group in sorted(groups, key=lambda g: (str(g[1:]), g[0])):
        pairs = [(bases[_all_but(run, BLOCKS)], run) for run in groups[group]]
        measures = {run: _measures(run) for pair in pairs for run in pair}
        name = ", ".join(f"{k}={v}" for k, v in zip(others, group[1:], strict=True))
        labels = {"runs": name or pairs[0][1].keys.get("model.name"), "blocks": group[0]}
        for measure in (LOSS, *distinct(name for _, run in pairs for name in measures[run])):
            sides = [
                [_figure(r, measures[r], measure) for r in s] for s in zip(*pairs, strict=True)
            ]
            change, p = difference(*sides), ""
            if len(pairs) == 1 and change and measure != LOSS:
                rows_of_pair = [(run, measures[run][measure]) for run in pairs[0]]
                change, p = _over_examples(*rows_of_pair) or (change, "")
            figures = (across(sides[0]), across(sides[1]), change, p)
            for kind, value in zip(("base", "Proteus", "difference", "p"), figures, strict=True):
                exhibit.add(value, **labels, measure=measure, seeds=len(pairs), figure=kind)
    return exhibit


def difference(
    base: Sequence[Estimate | None], other: Sequence[Estimate | None]
) -> Estimate | None:
    """Return the mean over seeds of `other` less `base`, unless a seed lacks either."""
    gaps = [b.value - a.value for a, b in zip(base, other, strict=True) if a and b]
    return over_seeds(gaps) if len(gaps) == len(base) else None


def _over_examples(*sides: tuple[Run, Row]) -> tuple[Estimate, str] | None:
    """Pair by id, if the two were given the same examples."""
    (_, first), (_, second) = sides
    if first["settings"] | {"model": 0} != second["settings"] | {"model": 0}:
        return None
    metric = first["metric"]
    a, b = (
        {s["id"]: s["scores"][metric] for s in run.results.samples(row) if metric in s["scores"]}
        for run, row in sides
    )
    if not a or a.keys() != b.keys():
        return None
    change, p = paired(metric, list(a.values()), [b[key] for key in a])
    return change, f"{p:.3f}"


def _measures(run: Run) -> dict[str, Row]:
    measures = {}
    for method, row in named_rows(run):
        is_minor = row["metric"] in LESSER_METRICS or row.get("method") in CONTROLS
        if not is_minor and row["task"] not in ("position", "openings"):
            length = f" at {row['length']}" if row.get("length") else ""
            by = "" if method == "icl" and "schedule" in run.config else f", {method}"
            measures[f"{task_label(row)} {row['metric']}{length}{by}"] = row
    return measures


def _figure(run: Run, measures: dict[str, Row], name: str) -> Estimate | None:
    return run.validation_loss() if name == LOSS else figure(measures.get(name))


def _grouped(runs: list[Run], keys: list[str]) -> dict[tuple[Any, ...], list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.keys.get(key) for key in keys)].append(run)
    return groups


def _all_but(run: Run, key: str) -> str:
    return repr(sorted(item for item in run.keys.items() if item[0] != key))
