"""The study `capacity`: recall against the state's size, as zoology draws it (arXiv 2402.18668)."""

import torch

from common.data.mqar import PARTS
from common.eval.mqar import BY_QUARTER
from common.report.exhibit import Exhibit, Plot
from common.report.runs import figure
from common.reproduce.plan import Plan
from common.reproduce.tuning import Tuned
from proteus.paper.arms import (
    BASE,
    METHOD,
    Figures,
    add_pair,
    begun,
    schedule_keys,
    search,
    untrained,
)
from proteus.schema.training import TrainConfig
from proteus.schema.verbs import Scale

STATE, WRITTEN = "state", "written in quarter"
NAMES = {STATE: "State size (bytes)"}
BOTH_ARMS = ("figure", ("difference", "verdict"))


def capacity(plan: Plan[Scale]) -> list[Exhibit]:
    keys, layouts = plan.keys, (BASE, plan.keys.study_layout)
    note = (
        "The fraction of values recalled by models that were trained on data=mqar. The difference "
        f"is Proteus ({keys.study_layout}) minus baseline. The state is a sequence's whole cache "
        f"in float32, and grows with the width of the heads. {METHOD}"
    )
    plot = Plot(STATE, ("model", "figure"), "load", "accuracy", log_x=True, without=BOTH_ARMS)
    title, rows = "Recall against state size", ("load", "model", STATE)
    by_load = Exhibit("capacity", title, note, rows, "figure", plot, names=NAMES)
    plot = Plot(WRITTEN, ("figure",), "setting", "accuracy", without=BOTH_ARMS)
    title = "Recall by where a fact was written"
    note = f"Each length uses its largest number of pairs. {note}"
    by_place = Exhibit("capacity-written", title, note, ("setting", WRITTEN), "figure", plot)

    arms: dict[str, Tuned] = {}
    for model in keys.capacity_models or [keys.study_model]:
        for width in sorted(keys.capacity_head_dims):
            pair = {f"{model}, heads of {width}, {r}": _arm(plan, model, width, r) for r in layouts}
            arms |= pair
            base, proteus = pair.values()
            if not (config := begun(base) or begun(proteus)):
                continue
            state, cells = state_bytes(config), _cells(base, proteus)
            for length, pairs in cells:
                both = (_accuracy(arm, "accuracy", length, pairs) for arm in (base, proteus))
                labels = {"load": _load(length, pairs), "model": model, STATE: state}
                add_pair(by_load, next(both), next(both), 1, **labels)
            for length, pairs in dict(cells).items():  # the last of each length
                setting = f"{_load(length, pairs)}; {model}, {state:,} bytes"
                for part in range(PARTS):
                    both = (_accuracy(a, BY_QUARTER[part], length, pairs) for a in (base, proteus))
                    labels = {"setting": setting, WRITTEN: part + 1}
                    add_pair(by_place, next(both), next(both), 1, **labels)
    return [by_load, by_place, search(plan, keys.capacity_rates).exhibit("capacity", arms)]


def state_bytes(config: TrainConfig) -> int:
    """Return the size of the cache after one sequence of the training context."""
    tokens = torch.zeros(1, config.data.context, dtype=torch.long)
    with torch.no_grad():
        return untrained(config, "cpu")(tokens, use_cache=True).cache.nbytes


def _arm(plan: Plan[Scale], model: str, width: int, layout: str) -> Tuned:
    arm = search(plan, plan.keys.capacity_rates).train(
        plan,
        f"mqar-{model}-heads{width}-{layout}",
        "data=mqar",
        "tokenizer=bytes",
        f"model={model}",
        f"model.head_dim={width}",
        *schedule_keys(plan, layout),
        defaults=plan.keys.capacity,
        ignoring=("data", "tokenizer"),
    )
    plan.evaluate(arm.runs, "mqar", "eval=mqar")
    return arm


def _cells(*arms: Tuned) -> list[tuple[int, int]]:
    """Return each length and number of pairs that has been scored, in order."""
    rows = (row for arm in arms for run in arm.runs for row in run.rows)
    tasks = {(row["length"], *row["task"].partition("pairs_")) for row in rows}
    return sorted((length, int(pairs)) for length, _, is_ours, pairs in tasks if is_ours)


def _accuracy(arm: Tuned, metric: str, length: int, pairs: int) -> Figures:
    return [
        figure(run.row(f"pairs_{pairs}", metric, method="icl", length=length)) for run in arm.runs
    ]


def _load(length: int, pairs: int) -> str:
    return f"{pairs:,} pairs in {length:,} tokens"
