"""Arms for the studies that tune a learning rate: the baseline, or one layout of Proteus."""

import math
from collections.abc import Sequence

import torch

from common.eval.intervals import Estimate
from common.report.comparisons import difference
from common.report.exhibit import Exhibit
from common.report.runs import Run, across, figure
from common.reproduce.plan import PAIRED, Plan
from common.reproduce.tuning import Search, Tuned
from proteus.model import ProteusForCausalLM
from proteus.paper.targets import BLOCKS
from proteus.schema.training import TrainConfig
from proteus.schema.verbs import Scale
from proteus.train import build_model, sized_tokenizer

BASE = "base"
METHOD = (
    "Each arm uses its own best learning rate, which was chosen on other seeds. "
    f"{PAIRED} A verdict other than unclear means that the interval excludes zero."
)

Figures = Sequence[Estimate | None]  # one per seed


def search(plan: Plan[Scale], rates: Sequence[float] = ()) -> Search:
    keys = plan.keys
    return Search(rates or keys.rates, keys.further_rates, keys.tuning_seeds, keys.study_seeds)


def schedule_keys(plan: Plan[Scale], layout: str) -> list[str]:
    if layout == BASE:
        return ["schedule.blocks=1"]
    axis, _, renormalized = layout.partition("-")
    return [
        f"schedule.blocks={plan.keys.head_blocks if axis == 'heads' else BLOCKS}",
        f"schedule.axis={axis}",
        f"schedule.renormalize={'true' if renormalized else 'false'}",
    ]


def on_text(
    plan: Plan[Scale], model: str, layout: str, variant: str = "", **changes: int | str
) -> Tuned:
    """Add an arm that trains on text, and its perplexity evaluation.

    Args:
        variant: a name for the `changes`, which are config keys that override the user's own.
    """
    size = plan.keys.sizes[0]
    arm = search(plan).train(
        plan,
        "-".join(filter(None, [size, model, variant, layout])),
        f"size={size}",
        f"model={model}",
        *schedule_keys(plan, layout),
        *(f"{key}={value}" for key, value in changes.items()),
        defaults=plan.keys.study_recipe,
        ignoring=tuple(changes),
    )
    plan.evaluate(arm.runs, "perplexity", "eval=perplexity")
    return arm


def nats(runs: Sequence[Run], length: int | None = None) -> Figures:
    """Return each run's loss per token of held-out text, by default at its training context."""
    rows = (
        run.row("perplexity", "perplexity", method="lm", length=length or context(run))
        for run in runs
    )
    return [(found := figure(row)) and Estimate(math.log(found.value)) for row in rows]


def context(run: Run) -> int | None:
    return run.keys.get("data.context")


def add_pair(
    exhibit: Exhibit, base: Figures, proteus: Figures, sign: int, **labels: object
) -> None:
    """Add both values, their difference and its verdict. `sign` is 1 if higher is better."""
    exhibit.add(across(base), figure=BASE, **labels)
    exhibit.add(across(proteus), figure="Proteus", **labels)
    exhibit.add(gap := difference(base, proteus), figure="difference", **labels)
    exhibit.add(verdict(gap, sign), figure="verdict", **labels)


def verdict(gap: Estimate | None, sign: int) -> str | None:
    if gap is None:
        return None
    if gap.low is None or gap.high is None or gap.low <= 0 <= gap.high:
        return "unclear"
    return "better" if sign * gap.value > 0 else "worse"


def begun(arm: Tuned) -> TrainConfig | None:
    """Return the config of an arm, which a plan knows only once one of its runs has begun."""
    return next((TrainConfig.parse(run.config) for run in arm.runs if run.config), None)


def untrained(config: TrainConfig, device: str) -> ProteusForCausalLM:
    with torch.device(device), torch.random.fork_rng([]):
        return build_model(config.replace(kernel="torch"), sized_tokenizer(config)).eval()
