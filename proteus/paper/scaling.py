"""The study `scaling`: does Proteus gain on its baseline as a setting grows toward the paper's?

One setting changes at a time, around the runs of `layouts`.
"""

from collections.abc import Callable
from typing import NamedTuple

from common.report.exhibit import Exhibit, Plot
from common.reproduce.plan import Plan
from common.reproduce.tuning import Tuned
from proteus.paper.arms import BASE, METHOD, add_pair, begun, nats, on_text, search, untrained
from proteus.schema.training import TrainConfig
from proteus.schema.verbs import Scale


class Factor(NamedTuple):
    label: str
    note: str
    variants: dict[str, dict[str, int]]  # by name, the keys that change
    value: Callable[[TrainConfig], int]


def scaling(plan: Plan[Scale]) -> list[Exhibit]:
    keys, exhibits, arms = plan.keys, [], dict[str, Tuned]()
    for name, factor in _factors(keys).items():
        note = (
            "Nats per token of held-out text; lower is better. The difference is Proteus "
            f"({keys.study_layout}) minus baseline. {factor.note} {METHOD}"
        )
        plot = Plot(name, ("model",), y="difference in nats", log_x=True, zero_line=True)
        title, rows = f"Proteus against its baseline, by {factor.label}", ("model", name)
        exhibit = Exhibit(f"scaling-{name}", title, note, rows, "figure")
        exhibit.plot = plot._replace(only=("figure", "difference"))
        exhibit.names = {name: factor.label.removeprefix("the ").capitalize()}
        for model in keys.scaling_models or [keys.study_model]:
            pairs = {}
            for variant, changes in [("", dict[str, int]()), *factor.variants.items()]:
                pair = []
                for layout in (BASE, keys.study_layout):
                    pair.append(arm := on_text(plan, model, layout, variant, **changes))
                    arms[", ".join(filter(None, [model, variant, layout]))] = arm
                if config := begun(pair[1]):
                    pairs[factor.value(config)] = [nats(arm.runs) for arm in pair]
            for value, (base, proteus) in sorted(pairs.items()):
                add_pair(exhibit, base, proteus, -1, model=model, **{name: value})
        exhibits.append(exhibit)
    return [*exhibits, search(plan).exhibit("scaling", arms)]


def _factors(keys: Scale) -> dict[str, Factor]:
    wider = "value" if keys.study_layout.startswith("values") else "memory"
    return {
        "width": Factor(
            "the first block's width",
            f"model.{wider}_expansion widens the memory of both models.",
            {f"{wider}{n}x": {f"model.{wider}_expansion": n} for n in keys.scaling_expansions},
            _first_block,
        ),
        "context": Factor(
            "the training context",
            "The horizon and the held-out sequences are as long as the context.",
            {
                f"context{length}x{batch}": {"data.context": length, "data.batch_size": batch}
                for length, batch in keys.scaling_contexts
            },
            lambda config: config.data.context,
        ),
        "tokens": Factor(
            "the training tokens",
            "Each run decays its learning rate fully over its own number of steps.",
            {f"steps{n}": {"trainer.max_steps": n} for n in keys.scaling_steps},
            lambda config: config.samples * config.data.context,
        ),
    }


def _first_block(config: TrainConfig) -> int:
    model = untrained(config, "meta").model
    widths = (layer.mixer.block_width(model.schedule) for layer in model.layers)
    return next(filter(None, widths)) // model.schedule.blocks
