"""The study `layouts`: does Proteus help with any layout of its blocks?"""

from common.report.comparisons import difference
from common.report.exhibit import Exhibit, Plot
from common.report.runs import across
from common.reproduce.plan import Plan
from proteus.paper.arms import BASE, METHOD, nats, on_text, search, verdict
from proteus.paper.targets import BLOCKS
from proteus.schema.verbs import Scale


def layouts(plan: Plan[Scale]) -> list[Exhibit]:
    keys, longer = plan.keys, plan.keys.position_length
    arms = {
        (model, layout): on_text(plan, model, layout)
        for model in keys.layouts_models or [keys.study_model]
        for layout in (BASE, *keys.layouts)
    }
    fewer = [f"eval.samples={keys.longer_samples}"] if keys.longer_samples else []
    for arm in arms.values():
        asked = "eval=perplexity", f"eval.lengths={longer}"
        plan.evaluate(arm.runs, "longer perplexity", *asked, defaults=fewer)
    note = (
        "Nats per token of held-out text; lower is better. The difference is a layout minus the "
        f"baseline. There are {BLOCKS} blocks, or {keys.head_blocks} along the heads. {METHOD}"
    )
    plot = Plot("layout", panel="model", y="difference in nats", kind="dots")
    plot = plot._replace(zero_line=True, only=("figure", "difference"))
    exhibits, usual = [], keys.study_layout
    for name, title, length in (
        ("layouts", "What a block is", None),
        ("layouts-longer", f"What a block is, on sequences of {longer:,} tokens", longer),
    ):
        exhibits.append(exhibit := Exhibit(name, title, note, ("model", "layout"), "figure", plot))
        losses = {arm: nats(tuned.runs, length) for arm, tuned in arms.items()}
        for (model, layout), own in losses.items():
            labels = {"model": model, "layout": layout}
            exhibit.add(across(own), figure="nats", **labels)
            if layout != BASE:
                gap = difference(losses[model, BASE], own)
                exhibit.add(gap, figure="difference", **labels)
                exhibit.add(verdict(gap, -1), figure="verdict", **labels)
            if layout not in (BASE, usual) and usual in keys.layouts:
                gap = difference(losses[model, usual], own)
                exhibit.add(gap, figure=f"minus {usual}", **labels)
    named = {", ".join(arm): tuned for arm, tuned in arms.items()}
    return [*exhibits, search(plan).exhibit("layouts", named)]
