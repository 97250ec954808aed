"""Each arm of a study at its own learning rate, chosen on seeds that are never reported.

An arm is first trained at every rate, with the tuning seeds. If the lowest validation loss is at an
end of the rates, the search goes a step further there. Only then are the study's seeds trained.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from common.errors import UserError
from common.eval.intervals import Estimate
from common.report.exhibit import Best, Exhibit
from common.report.runs import Run
from common.report.writing import TRIALS
from common.reproduce.plan import Plan

LEAST_RATES = 3
UNKNOWN = "TBD"  # in the name of a run whose rate has not been chosen yet


class Tuned(NamedTuple):
    runs: list[Run]  # of the study's seeds
    rate: float | None  # None until every trial has ended
    losses: dict[float, float | None]  # by rate: infinite if it diverged, None if it is unfinished

    @property
    def doubt(self) -> str:
        if self.rate is None:
            return "no rate is chosen"
        ends = {min(self.losses): "lowest", max(self.losses): "highest"}
        return f"the best rate is the {ends[self.rate]} tried" if self.rate in ends else ""


@dataclass(frozen=True)
class Search:
    """A learning-rate search.

    Args:
        rates: the learning rates that every arm tries.
        further: how many more rates an arm may try beyond either end of that range.
        tuning_seeds, seeds: the seeds that choose the rate, and the seeds that are reported.
    """

    rates: Sequence[float]
    further: int
    tuning_seeds: Sequence[int]
    seeds: Sequence[int]

    def __post_init__(self) -> None:
        if len(set(self.rates)) < LEAST_RATES:
            raise UserError(
                f"The learning rates {list(self.rates)} are too few to choose from.",
                f"Give at least {LEAST_RATES}.",
            )
        if both := set(self.tuning_seeds) & set(self.seeds):
            raise UserError(
                f"Seed {min(both)} would both choose the learning rate and be reported.",
                "Give study seeds that are not among the tuning seeds.",
            )

    def train(self, plan: Plan[Any], name: str, *arguments: str, **options: Any) -> Tuned:
        """Add an arm's jobs to `plan`. The other arguments are those of `Plan.train`."""

        def at(folder: str, rate: float, seeds: Sequence[int]) -> list[Run]:
            return plan.train(folder, *arguments, f"optimizer.lr={rate:g}", seeds=seeds, **options)

        def tried(rate: float) -> float | None:
            trials = at(f"{TRIALS}/{name}-lr{rate:g}", rate, self.tuning_seeds)
            plan.settled |= {run.name for run in trials if run.has_diverged}
            if any(run.has_diverged for run in trials):
                return math.inf
            found = [loss.value for run in trials if (loss := run.validation_loss())]
            return fmean(found) if len(found) == len(trials) else None

        losses = {rate: tried(rate) for rate in sorted(self.rates)}
        for _ in range(self.further):
            if (beyond := _beyond(losses)) is not None:
                losses = dict(sorted((losses | {beyond: tried(beyond)}).items()))
        if (best := _best(losses)) is not None:
            return Tuned(at(f"{name}-lr{best:g}", best, self.seeds), best, losses)
        # A dry run shows these at the middle rate.
        runs = at(f"{name}-lr{UNKNOWN}", list(losses)[len(losses) // 2], self.seeds)
        plan.waiting |= {run.name for run in runs}
        return Tuned(runs, None, losses)

    def exhibit(self, study: str, arms: dict[str, Tuned]) -> Exhibit:
        seeds = ", ".join(map(str, self.tuning_seeds))
        note = (
            "Validation loss in nats per token, by learning rate. The lowest is chosen. "
            f"These runs appear in no other table. Their seeds are: {seeds}."
        )
        title = f"The learning rates of {study}"
        exhibit = Exhibit(f"{study}-rates", title, note, ("arm",), "rate")
        exhibit.best = Best(("rate",), lambda _: -1)
        for rate in sorted({rate for arm in arms.values() for rate in arm.losses}):
            for name, arm in arms.items():
                if rate in arm.losses:
                    exhibit.add(_shown(arm.losses[rate]), arm=name, rate=f"{rate:g}")
        for name, arm in arms.items():
            exhibit.add(f"{arm.rate:g}" if arm.rate else None, arm=name, rate="chosen")
            exhibit.add(arm.doubt, arm=name, rate="doubt")
        return exhibit


def _best(losses: dict[float, float | None]) -> float | None:
    ended = {rate: loss for rate, loss in losses.items() if loss is not None}
    if len(ended) < len(losses) or min(ended.values()) == math.inf:
        return None
    return min(ended, key=ended.__getitem__)


def _beyond(losses: dict[float, float | None]) -> float | None:
    """Return the next rate past the end at which the best lies, or below if all diverged."""
    rates, best = list(losses), _best(losses)
    if best == rates[0] or set(losses.values()) == {math.inf}:
        return float(f"{rates[0] ** 2 / rates[1]:.3g}")
    return float(f"{rates[-1] ** 2 / rates[-2]:.3g}") if best == rates[-1] else None


def _shown(loss: float | None) -> Estimate | str | None:
    return None if loss is None else "diverged" if loss == math.inf else Estimate(loss)
