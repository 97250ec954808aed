"""Exhibits across arms: whatever was swept, and a method against its baseline."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from common.eval.intervals import Estimate, paired
from common.report.arms import Arm, arm_keys, arms_of, is_number
from common.report.exhibit import Best, Exhibit, Plot, seed_mean, seeds_of
from common.report.measures import LOSS, Measures
from common.report.runs import Run, across, differing_keys
from common.report.scale import model_name
from common.report.scores import OF_THE_MODEL
from common.report.words import BLOCKS, capitalized, in_sentence, label_words
from common.runs.results import Row

LAYOUT = ("schedule.axis", "schedule.renormalize")  # with one block, they change nothing


def sweeps(runs: list[Run], names: dict[str, str] | None = None) -> list[Exhibit]:
    """One exhibit per swept key. Runs that differ only in their seed are averaged."""
    swept, measures, exhibits = arm_keys(runs) or differing_keys(runs), Measures(runs), []
    for key in swept:
        others = [other for other in swept if other != key]
        arms = arms_of(runs, [*others, key])
        values = [arm.settings[key] for arm in arms]
        numeric = key != "seed" and all(map(is_number, values))
        wide = numeric and min(values) > 0 and max(values) >= 4 * min(values)
        exhibit = Exhibit(
            "sweep-" + re.sub(r"[^\w.]", "_", key),
            f"Results by {in_sentence(label_words(key))}",
            rows=(*others, key, "seeds"),
            column="measure",
            plot=Plot(
                key, tuple(others), "measure", kind="lines" if numeric else "dots", log_x=wide
            ),
            best=Best((*swept, "seeds"), measures.direction),
            names=dict(names or {}),
        )
        measures.describe(exhibit)
        for arm in arms:
            measures.add_means(exhibit, Arm({key: arm.settings[key]} | arm.settings, arm.runs))
        exhibits.append(exhibit)
    return exhibits


class _Pair(NamedTuple):
    base: Run
    other: Run


def against_base(
    runs: list[Run],
    method: str = "method",
    tuned: Sequence[str] = (),
    names: dict[str, str] | None = None,
) -> Exhibit:
    """Compare each multi-block run with the one-block run of the same seed.

    Args:
        method: what to call the runs with several blocks.
        tuned: keys in which the two may also differ, as each has its own best value.
    """
    free = (BLOCKS, *LAYOUT, *tuned)
    bases = {_all_but(run, *free): run for run in runs if run.keys.get(BLOCKS) == 1}
    base_of = {
        run: base
        for run in runs
        if run.keys.get(BLOCKS, 1) > 1 and (base := bases.get(_all_but(run, *free)))
    }
    measures = Measures([*base_of, *bases.values()])
    others = [key for key in arm_keys(list(base_of), tuned) if key != BLOCKS]
    arms = arms_of(list(base_of), [*others, BLOCKS])
    note = f"The difference is {method} minus baseline (one block), between runs of the same seed."
    if any(len(arm.runs) > 1 for arm in arms):
        note += " With several seeds, p is from a paired t-test, uncorrected for multiple tests."
    if any(len(arm.runs) == 1 for arm in arms):
        note += (
            " With one seed, p is from McNemar's test or a permutation test over the examples, and "
            "says nothing about the variance between runs."
        )
    plot = Plot("blocks", ("runs",), "measure", "difference from baseline", "dots", zero_line=True)
    exhibit = Exhibit(
        "paired",
        f"{capitalized(method)} against its baseline",
        note,
        ("runs", "blocks", "measure", "seeds"),
        "figure",
        plot._replace(only=("figure", "difference")),
        best=Best(("figure",), lambda p: measures.direction(p) * (p["figure"] in ("base", method))),
        names=(names or {}) | {"base": "Baseline"},
    )
    measures.describe(exhibit, by_pairs=True)
    exhibit.units = {}
    for arm in arms:
        pairs = [_Pair(base_of[run], run) for run in arm.runs]
        shared = Arm({key: arm.settings[key] for key in others}, arm.runs)
        name = ", ".join(f"{key}={value}" for key, value in shared.settings.items())
        exhibit.names[name] = shared.name
        first = arm.runs[0]
        own = model_name(first.keys["hf"]) if first.is_only_scored else first.keys.get("model.name")
        labels = {"runs": name or own, "blocks": arm.settings[BLOCKS]}
        for measure in measures.names:
            if measure == LOSS or any(measure in measures.rows[run] for run in arm.runs):
                values = _compared(measures, pairs, measure)
                for kind, value in zip(("base", method, "difference", "p"), values, strict=True):
                    exhibit.add(value, **labels, measure=measure, seeds=len(pairs), figure=kind)
    return exhibit


def difference(
    base: Sequence[Estimate | None], other: Sequence[Estimate | None]
) -> Estimate | None:
    """Return the mean over seeds of `other` minus `base`, unless a seed lacks either."""
    gaps = [b.value - a.value for a, b in zip(base, other, strict=True) if a and b]
    return seed_mean(gaps) if len(gaps) == len(base) else None


def _compared(
    measures: Measures, pairs: list[_Pair], name: str
) -> tuple[Estimate | str | None, ...]:
    """Return the baseline's value, the other's, their difference, and its p-value if it has one."""
    from scipy.stats import ttest_1samp

    base, other = ([measures.of(run, name) for run in side] for side in zip(*pairs, strict=True))
    if all(base) and all(other) and not all(Measures(pair).is_comparable(name) for pair in pairs):
        return across(base), across(other), "not comparable", ""
    change, p = difference(base, other), None
    if len(set(gaps := seeds_of(change))) > 1:
        p = float(ttest_1samp(gaps, 0).pvalue)
    elif len(pairs) == 1 and change and name != LOSS:
        sides = [(run, measures.rows[run][name]) for run in pairs[0]]
        change, p = _over_examples(*sides) or (change, None)
    return across(base), across(other), change, "" if p is None else Estimate(p)


def _over_examples(*sides: tuple[Run, Row]) -> tuple[Estimate, float] | None:
    """Pair by id, if the two were given the same examples."""
    (_, first), (_, second) = sides
    unknown = dict.fromkeys([*OF_THE_MODEL, BLOCKS, *LAYOUT])
    if first["settings"] | unknown != second["settings"] | unknown:
        return None
    metric = first["metric"]
    a, b = (
        {s["id"]: s["scores"][metric] for s in run.results.samples(row) if metric in s["scores"]}
        for run, row in sides
    )
    if not a or a.keys() != b.keys():
        return None
    return paired(metric, list(a.values()), [b[key] for key in a])


def _all_but(run: Run, *keys: str) -> str:
    return repr(sorted(item for item in run.keys.items() if item[0] not in keys))
