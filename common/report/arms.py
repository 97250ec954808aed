"""Arms: the groups of runs that differ in nothing but their seed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

from common.config.values import Values
from common.report.runs import Run, compared_by_keys, differing_keys
from common.report.words import setting


class Arm(NamedTuple):
    settings: Values  # the keys that tell it from the other arms
    runs: list[Run]

    @property
    def name(self) -> str:
        return ", ".join(setting(key, value) for key, value in self.settings.items())


def arm_keys(runs: Sequence[Run], ignoring: Sequence[str] = ()) -> list[str]:
    return [key for key in differing_keys(runs, ignoring) if key != "seed"]


def arms_of(runs: Sequence[Run], keys: Sequence[str] | None = None) -> list[Arm]:
    """Return the arms in the order of their settings, each with its runs in the order of seeds.

    A folder with results and no keys to compare is an arm of its own.
    """
    known = sorted(compared_by_keys(runs), key=lambda run: order([run.keys.get("seed")]))
    keys, groups = arm_keys(known) if keys is None else keys, defaultdict(list)
    for run in known:
        groups[tuple(run.keys.get(key) for key in keys)].append(run)
    arms = [Arm(dict(zip(keys, g, strict=True)), groups[g]) for g in sorted(groups, key=order)]
    return arms + [Arm({"folder": run.name}, [run]) for run in runs if run not in known]


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def order(values: Iterable[object]) -> list[tuple[float, str]]:
    """Return a sort key that puts numbers by size, and then anything else by its text."""
    return [(value, "") if is_number(value) else (float("inf"), str(value)) for value in values]
