"""The study `readings`: does Proteus help under any reading of what a block is?"""

from common.report.comparisons import difference
from common.report.exhibit import Exhibit, Plot
from common.report.runs import across
from common.reproduce.plan import Plan
from proteus.paper.arms import BASE, METHOD, nats, on_text, search, verdict
from proteus.paper.targets import BLOCKS
from proteus.schema.verbs import Scale


def readings(plan: Plan[Scale]) -> list[Exhibit]:
    keys, longer = plan.keys, plan.keys.position_length
    arms = {
        (model, reading): on_text(plan, model, reading)
        for model in keys.readings_models or [keys.study_model]
        for reading in (BASE, *keys.readings)
    }
    fewer = [f"eval.samples={keys.longer_samples}"] if keys.longer_samples else []
    for arm in arms.values():
        asked = "eval=perplexity", f"eval.lengths={longer}"
        plan.evaluate(arm.runs, "longer perplexity", *asked, defaults=fewer)
    note = (
        "Nats per token of held-out text; lower is better. The difference is a reading minus the "
        f"baseline. There are {BLOCKS} blocks, or {keys.head_blocks} along the heads. {METHOD}"
    )
    plot = Plot("reading", panel="model", y="difference in nats", kind="dots")
    plot = plot._replace(zero_line=True, only=("figure", "difference"))
    exhibits, usual = [], keys.study_reading
    for name, title, length in (
        ("readings", "What a block is", None),
        ("readings-longer", f"What a block is, on sequences of {longer:,} tokens", longer),
    ):
        exhibits.append(exhibit := Exhibit(name, title, note, ("model", "reading"), "figure", plot))
        losses = {arm: nats(tuned.runs, length) for arm, tuned in arms.items()}
        for (model, reading), own in losses.items():
            labels = {"model": model, "reading": reading}
            exhibit.add(across(own), figure="nats", **labels)
            if reading != BASE:
                gap = difference(losses[model, BASE], own)
                exhibit.add(gap, figure="difference", **labels)
                exhibit.add(verdict(gap, -1), figure="verdict", **labels)
            if reading not in (BASE, usual) and usual in keys.readings:
                gap = difference(losses[model, usual], own)
                exhibit.add(gap, figure=f"minus {usual}", **labels)
    named = {", ".join(arm): tuned for arm, tuned in arms.items()}
    return [*exhibits, search(plan).exhibit("readings", named)]
