"""Studies beyond the Proteus paper: noise across seeds, the mechanism, and other schedules."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

from common.data.interference import PARTS
from common.errors import require_number
from common.eval.intervals import Estimate, mean_of
from common.report.comparisons import difference
from common.report.exhibit import Exhibit, Plot
from common.report.runs import Run, across, figure
from common.reproduce.plan import PAIRED, Plan, Target, change, result
from proteus.paper.ablations import optimizers, resets
from proteus.paper.capacity import capacity
from proteus.paper.layouts import layouts
from proteus.paper.scaling import scaling
from proteus.paper.targets import BLOCKS, by_position, held_out
from proteus.schema.verbs import Scale

BITS = "bits_per_byte"
LESS_IS_BETTER = "Bits per byte of held-out text; lower is better."
GROWING = f"schedule.blocks={BLOCKS}"

# By the end of a run's name. The first two are the paper's own runs.
BASE, UNIFORM = "blocks1", f"blocks{BLOCKS}"
VARIANTS = {
    BASE: ("schedule.blocks=1",),
    UNIFORM: (GROWING,),
    "constant": (GROWING, "schedule=constant", "schedule.fraction=0.5"),
    "expanded": (GROWING, "schedule.start=0.5", "model.memory_expansion=2"),
    "power0.5": (GROWING, "schedule=power", "schedule.exponent=0.5"),
    "power2": (GROWING, "schedule=power", "schedule.exponent=2"),
    "learned": (GROWING, "schedule=learned"),
}
MECHANISMS = {
    "neither": BASE,
    "bottleneck": "constant",
    "fresh capacity": "expanded",
    "both": UNIFORM,
}
SCHEDULES = {
    "uniform": UNIFORM,
    "power 0.5": "power0.5",
    "power 2": "power2",
    "learned": "learned",
    "base": BASE,
}


def seeds(plan: Plan[Scale]) -> list[Exhibit]:
    base, proteus = _on_text(plan, BASE), _on_text(plan, UNIFORM)
    note = f"{LESS_IS_BETTER} The difference is Proteus minus its baseline. {PAIRED}"
    plot = _differences(Plot("seed", kind="dots"))
    overall = Exhibit(
        "seeds", "Proteus against its baseline, by seed", note, ("seed",), "figure", plot
    )
    groups = {str(seed): slice(i, i + 1) for i, seed in enumerate(plan.keys.study_seeds)}
    for seed, these in (groups | {"mean": slice(None)}).items():
        for name, runs in (("base", base), ("Proteus", proteus)):
            overall.add(_bits(runs[these]), seed=seed, figure=name)
        overall.add(_bits(proteus[these], base[these]), seed=seed, figure="difference")

    title, plot = "Proteus against its baseline, by position", _differences(Plot("position"))
    note += " Each position is the end of a bucket."
    along = Exhibit("seeds-position", title, note, ("position",), "figure", plot)
    for end in by_position(plan, base + proteus):
        add = partial(along.add, position=end)
        for name, runs in (("base", base), ("Proteus", proteus)):
            add(result(runs, "position", BITS, method="lm", length=end), figure=name)
        add(change(base, proteus, "position", BITS, method="lm", length=end), figure="difference")
    return [overall, along]


def mechanism(plan: Plan[Scale]) -> list[Exhibit]:
    legend = (
        "The variant bottleneck keeps half of the memory open throughout, fresh capacity grows "
        "from the baseline's memory to twice that, and both is Proteus. Each difference is the "
        "variant minus neither, which is the baseline. Fresh capacity has other shapes, and so "
        "other initial weights."
    )
    title = "Bottleneck or fresh capacity"
    return [_compared(plan, "mechanism", title, legend, MECHANISMS), _interference(plan, legend)]


def schedules(plan: Plan[Scale]) -> list[Exhibit]:
    note = "Each difference is the schedule minus uniform."
    compared = _compared(plan, "schedules", "Schedules", note, SCHEDULES)
    note = "The mean over layers, and over seeds."
    plot = Plot("position", ("schedule",), y="fraction of the memory that is open")
    title = "What each schedule opens"
    opened = Exhibit("schedules-openings", title, note, ("position",), "schedule", plot)
    for name, variant in SCHEDULES.items():
        if variant != BASE:
            plan.evaluate(runs := _on_text(plan, variant), "openings", "eval=openings")
            for position in _lengths(runs, "openings"):
                share = result(runs, "openings", "open", method="icl", length=position)
                opened.add(share, position=position, schedule=name)
    return [compared, opened, _stretched(plan)]


def _compared(
    plan: Plan[Scale], name: str, title: str, note: str, variants: dict[str, str]
) -> Exhibit:
    """Compare each variant with the first one."""
    note, plot = f"{LESS_IS_BETTER} {note} {PAIRED}", _differences(Plot("variant", kind="dots"))
    exhibit = Exhibit(name, title, note, ("variant",), "figure", plot)
    first = _on_text(plan, next(iter(variants.values())))
    for label, variant in variants.items():
        runs = _on_text(plan, variant)
        exhibit.add(_bits(runs), variant=label, figure="bits per byte")
        if runs != first:
            exhibit.add(_bits(runs, first), variant=label, figure="difference")
    return exhibit


def _interference(plan: Plan[Scale], legend: str) -> Exhibit:
    note = (
        "The fraction of values recalled by models that were trained on data=interference, by the "
        f"quarter of the context that wrote the fact and the one that asks. {legend} {PAIRED}"
    )
    plot = Plot("asked in", ("variant",), "fact", "recall", "dots", only=("figure", "recall"))
    title, rows = "Recall by where a fact was written", ("fact", "asked in", "variant")
    exhibit = Exhibit("mechanism-interference", title, note, rows, "figure", plot)
    models = {label: _on_facts(plan, variant) for label, variant in MECHANISMS.items()}
    for written in range(1, PARTS + 1):
        task, fact = f"written_in_{written}", f"written in quarter {written}"
        ends = _lengths(chain(*models.values()), task) or [0] * (PARTS + 1 - written)
        for asked, end in enumerate(ends, written):
            for label, runs in models.items():
                labels = {"fact": fact, "asked in": f"quarter {asked}", "variant": label}
                exhibit.add(result(runs, task, "accuracy", length=end), figure="recall", **labels)
                if label != "neither":
                    gain = change(models["neither"], runs, task, "accuracy", length=end)
                    exhibit.add(gain, figure="difference", **labels)
    return exhibit


def _stretched(plan: Plan[Scale]) -> Exhibit:
    note = (
        f"{LESS_IS_BETTER} The uniform model with its openings spread over a longer horizon, "
        f"minus the same model as trained. Each position is the end of a bucket. {PAIRED}"
    )
    plot = Plot("position", ("horizon",), y="difference in bits per byte", zero_line=True)
    exhibit = Exhibit("schedules-stretch", "A stretched horizon", note, ("position",), "horizon")
    exhibit.plot = plot._replace(without=("position", ("up to the horizon",)))
    ends = by_position(plan, runs := _on_text(plan, UNIFORM))

    def mean(method: str, buckets: list[int]) -> list[Estimate | None]:
        parts = (
            [figure(run.row("position", BITS, method=method, length=end)) for end in buckets]
            for run in runs
        )
        return [mean_of(list(filter(None, own))) if own and all(own) else None for own in parts]

    for horizon in plan.keys.horizons:
        require_number("proteus.horizons", horizon, whole=True, at_least=ends[0], at_most=ends[-1])
        asked = "eval=position", f"eval.lengths={ends[-1]}", f"schedule.horizon={horizon}"
        plan.evaluate(runs, f"position, stretched to {horizon}", *asked)
        spans: dict[int | str, list[int]] = {end: [end] for end in ends}
        spans["up to the horizon"] = [end for end in ends if end <= horizon]
        for position, buckets in spans.items():
            gap = difference(mean("lm", buckets), mean(f"horizon@{horizon}", buckets))
            exhibit.add(gap, position=position, horizon=horizon)
    return exhibit


def _on_text(plan: Plan[Scale], variant: str) -> list[Run]:
    size, model = plan.keys.sizes[0], plan.keys.study_model
    keys = f"size={size}", f"model={model}", *VARIANTS[variant]
    runs = plan.train(f"{size}-{model}-{variant}", *keys, seeds=plan.keys.study_seeds)
    plan.evaluate(runs, "perplexity", "eval=perplexity")
    return runs


def _on_facts(plan: Plan[Scale], variant: str) -> list[Run]:
    settings, model = plan.keys, plan.keys.study_model
    narrower = [f"model.hidden_ratio={settings.interference_hidden_ratio}"] * (model == "titans")
    runs = plan.train(
        f"interference-{model}-{variant}",
        "data=interference",
        f"model={model}",
        *VARIANTS[variant],
        seeds=settings.study_seeds,
        defaults=[*settings.interference, *narrower],
        ignoring=("data", "tokenizer"),
    )
    plan.evaluate(runs, "interference", "eval=interference")
    return runs


def _bits(runs: list[Run], less: list[Run] | None = None) -> Estimate | None:
    """One seed's interval would be over examples, and is left out."""
    found = [held_out(run, BITS) for run in runs]
    if less is not None:
        return difference([held_out(run, BITS) for run in less], found)
    return across([each and Estimate(each.value) for each in found])


def _differences(plot: Plot) -> Plot:
    y = "difference in bits per byte"
    return plot._replace(y=y, zero_line=True, only=("figure", "difference"))


def _lengths(runs: Iterable[Run], task: str) -> list[int]:
    """Return the scored lengths, which depend on a training context unknown to the plan."""
    return sorted({row["length"] for run in runs for row in run.rows if row["task"] == task})


STUDIES: dict[str, Target] = {
    study.__name__: study
    for study in (seeds, mechanism, schedules, layouts, capacity, scaling, optimizers, resets)
}
