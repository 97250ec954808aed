"""The studies `optimizers` and `resets`: one change to the training, with and without Proteus.

The unchanged arms are those of `layouts`.
"""

from typing import NamedTuple

from common.errors import UserError
from common.eval.intervals import Estimate
from common.report.comparisons import difference
from common.report.exhibit import Exhibit, Plot
from common.reproduce.plan import Plan
from common.reproduce.tuning import Tuned
from proteus.paper.arms import BASE, METHOD, Figures, add_pair, nats, on_text, search, verdict
from proteus.schema.verbs import Scale

UNITS = "Nats per token of held-out text; lower is better."


class Ablation(NamedTuple):
    study: str
    key: str
    value: str
    variant: str  # in the names of the changed runs
    usual: str  # what the report calls the key's default
    changed: str  # and `value`


def optimizers(plan: Plan[Scale]) -> list[Exhibit]:
    muon = Ablation(
        "optimizers", "optimizer.name", "muon", variant="muon", usual="AdamW", changed="Muon"
    )
    return _compare(plan, muon)


def resets(plan: Plan[Scale]) -> list[Exhibit]:
    reset = Ablation(
        "resets",
        "data.reset_documents",
        "true",
        variant="resets",
        usual="no resets",
        changed="document resets",
    )
    return _compare(plan, reset)


def _compare(plan: Plan[Scale], ablation: Ablation) -> list[Exhibit]:
    study, key, value, variant, usual, changed = ablation
    if plan.is_given(key):
        raise UserError(f"The study {study} sets {key} itself.", "Leave it out.")
    layout = plan.keys.study_layout
    losses = Exhibit(
        study,
        f"Proteus against its baseline, with {usual} and with {changed}",
        f"{UNITS} The difference is Proteus ({layout}) minus baseline. {METHOD}",
        rows=("model", "training"),
        column="figure",
        plot=Plot(
            "training",
            panel="model",
            y="difference in nats",
            kind="dots",
            zero_line=True,
            only=("figure", "difference"),
        ),
    )
    effects = Exhibit(
        f"{study}-effect",
        f"The effect of {changed}",
        f"{UNITS} The difference is the value with {changed} minus that with {usual}. {METHOD}",
        rows=("model", "arm"),
        column="figure",
    )
    arms: dict[str, Tuned] = {}
    for model in plan.keys.ablation_models:
        found = []
        for label, name, changes in ((usual, "", {}), (changed, variant, {key: value})):
            pair = {each: on_text(plan, model, each, name, **changes) for each in (BASE, layout)}
            arms |= {f"{model}, {label}, {each}": arm for each, arm in pair.items()}
            base, proteus = (nats(arm.runs) for arm in pair.values())
            add_pair(losses, base, proteus, -1, model=model, training=label)
            gaps = _gaps(base, proteus)
            found.append({BASE: base, "Proteus": proteus, "Proteus minus baseline": gaps})
        before, after = found
        for arm in before:
            effect = difference(before[arm], after[arm])
            effects.add(effect, model=model, arm=arm, figure="difference")
            effects.add(verdict(effect, -1), model=model, arm=arm, figure="verdict")
    return [losses, effects, search(plan).exhibit(study, arms)]


def _gaps(base: Figures, proteus: Figures) -> Figures:
    """Return Proteus minus its baseline, seed by seed."""
    return [a and b and Estimate(b.value - a.value) for a, b in zip(base, proteus, strict=True)]
