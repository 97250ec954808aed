"""`best_over=KEY`: each arm at its own best value of a key, as validation loss chooses it."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from common.errors import UserError
from common.report.arms import Arm, arm_keys, arms_of, is_number
from common.report.exhibit import Best, Exhibit, Plot
from common.report.measures import Measures
from common.report.runs import Run
from common.report.scale import share_their_text
from common.report.words import capitalized, in_sentence, label_words, value_text


class Choice(NamedTuple):
    arm: Arm  # with the runs of the chosen value, or none if no value has all its runs finished
    value: object
    edge: str  # `lowest`, `highest` or `only` of the values tried, or empty
    doubts: list[str]


class Tuning:
    """The choice of `key` in each arm.

    Attributes:
        tied: `key`, and the keys that only follow it.
        keys: those that tell the arms apart.
    """

    def __init__(self, runs: list[Run], key: str) -> None:
        self.key = _swept_key(runs, key)
        self.words = in_sentence(label_words(self.key))
        self.tied = _tied_keys(runs, self.key)
        self.keys = arm_keys(runs, self.tied)
        arms = arms_of(runs, self.keys)
        if not all(share_their_text(arm.runs) for arm in arms):
            raise UserError(
                f"best_over={key} would compare losses on different validation text or tokens.",
                "Choose a key that leaves both unchanged, such as optimizer.lr, and runs whose "
                "files did not change between them.",
            )
        self.tried = [arms_of(arm.runs, [self.key]) for arm in arms]
        self.choices = [self._choose(arm, own) for arm, own in zip(arms, self.tried, strict=True)]
        self.runs = [run for choice in self.choices for run in choice.arm.runs]
        if not self.runs:
            raise UserError(
                f"best_over={key} needs validation losses, and no value has all its runs finished.",
                "Repeat the `train` command to finish them.",
            )

    @property
    def note(self) -> str:
        return f"Each arm is at the {self.words} with its lowest mean validation loss."

    @property
    def caveat(self) -> str:
        """Arms with the same caveat share a sentence."""
        arms = defaultdict(list)
        for choice in self.choices:
            for doubt in choice.doubts:
                arms[doubt].append(choice.arm.name)
        return " ".join(
            f"{capitalized(doubt)}."
            if not self.keys
            else f"For {'every arm' if len(own) == len(self.choices) else ' and '.join(own)}, "
            f"{doubt}."
            for doubt, own in arms.items()
        )

    def exhibit(self, names: dict[str, str]) -> Exhibit:
        values = arms_of([run for own in self.tried for arm in own for run in arm.runs], [self.key])
        tried = ", ".join(value_text(arm.settings[self.key]) for arm in values)
        note = f"{self.note} Values tried: {tried}. The same runs chose it and are reported."
        axis = ", ".join(in_sentence(label_words(key)) for key in self.keys)
        exhibit = Exhibit(
            "best",
            f"Results at each arm's best {self.words}",
            note,
            (*self.keys, self.key, "seeds"),
            "measure",
            Plot("arm", panel="measure", kind="dots", below_x=self.key),
            caveat=self.caveat,
            names=names | {"arm": capitalized(axis) or "Arm", self.key: f"Best {self.words}"},
        )
        measures = Measures(self.runs)
        measures.describe(exhibit)
        exhibit.best = Best((*exhibit.rows, "arm", "edge"), measures.direction)
        for arm, value, edge, _ in self.choices:
            name = ", ".join(map(value_text, arm.settings.values())) or "all runs"
            chosen = {self.key: value if arm.runs else ""}
            measures.add_means(exhibit, arm, **chosen, arm=name, edge=edge)
        return exhibit

    def _choose(self, arm: Arm, candidates: list[Arm]) -> Choice:
        runs = {each.settings[self.key]: each.runs for each in candidates}
        losses = {
            value: {run.keys.get("seed"): run.validation_loss() for run in own}
            for value, own in runs.items()
        }
        whole = {value: own for value, own in losses.items() if all(own.values())}
        doubts = []
        if lacking := [value_text(value) for value in runs if value not in whole]:
            doubts.append(
                f"{self.words} {' and '.join(lacking)} could not be chosen, as a run failed or is "
                "unfinished"
            )
        if not whole:
            return Choice(arm._replace(runs=[]), None, "", doubts)
        # Seeds that were run at the winner alone must not count for or against it.
        shared = set.intersection(*map(set, whole.values()))
        if not shared:
            doubts.append("the values were compared on different seeds")
        elif any(own.keys() != shared for own in whole.values()):
            doubts.append(f"the choice is based on the seeds that all values share ({len(shared)})")

        def mean_loss(value: object) -> float:
            own = [whole[value][seed] for seed in shared or whole[value]]
            return fmean(loss.value for loss in own if loss)

        best = min(whole, key=mean_loss)
        # A value that diverged bounds the search. One that is still training does not.
        tried = [v for v, own in runs.items() if v in whole or any(map(_has_diverged, own))]
        if edge := _edge(best, tried):
            further = {"lowest": ", so a lower one may be better", "only": ""}
            then = further.get(edge, ", so a higher one may be better")
            doubts.insert(0, f"the best {self.words} is the {edge} value tried{then}")
        return Choice(arm._replace(runs=runs[best]), best, edge, doubts)


def _has_diverged(run: Run) -> bool:
    return run.record.get("status") in ("failed", "done") and run.validation_loss() is None


def _edge(best: object, tried: list[object]) -> str:
    if len(tried) == 1:
        return "only"
    if not is_number(best):
        return ""
    numbers = list(filter(is_number, tried))
    return "lowest" if best == min(numbers) else "highest" if best == max(numbers) else ""


def _swept_key(runs: list[Run], given: str) -> str:
    """Return the config key that `given` means: a group such as `model` stands for its name."""
    swept = arm_keys(runs)
    fix = f"Choose from: {', '.join(swept)}." if swept else "Sweep a key with `train -m` first."
    if given == "seed":
        raise UserError("best_over=seed would report the luckiest run; seeds are averaged.", fix)
    for key in (given, f"{given}.name"):
        if len({run.keys.get(key) for run in runs}) > 1:
            return key
    if any(given in run.keys for run in runs):
        raise UserError(f"best_over={given}: every run has the same value of it.", fix)
    raise UserError(f"best_over={given}: no run has this key.", fix)


def _tied_keys(runs: list[Run], key: str) -> list[str]:
    """Return the keys that map one to one onto `key`, as the horizon follows the context.

    A group's name, such as `model.name`, also brings the keys that its value decides.
    """

    def count(*keys: str) -> int:
        return len({tuple(run.keys.get(k) for k in keys) for run in runs})

    is_group = key.endswith((".name", "size")) and isinstance(runs[0].keys.get(key), str)
    return [
        other
        for other in {name for run in runs for name in run.keys} - {"seed"}
        if count(key, other) == count(key) and (is_group or count(other) == count(key))
    ]
