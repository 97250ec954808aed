"""Exhibits of each run's own results: its training, scores and predictions."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from common.base.terminal import quantity_range
from common.eval.intervals import Estimate, estimate
from common.report.arms import Arm, arms_of
from common.report.caveats import COUNTS, add_caveats, is_modified
from common.report.exhibit import Exhibit, Plot, distinct
from common.report.runs import Run, figure
from common.report.scale import corpus, tokenizer
from common.report.words import CONTROLS, capitalized, direction, in_sentence, value_words
from common.runs.results import Row

CURVE_POINTS = 200
DEPTH_BINS = 5
PREDICTIONS_SHOWN = 200
HELD_OUT = ("perplexity", "position")  # the tasks that score plain text
OF_THE_MODEL = ("model", "identity")
HASHES = (*OF_THE_MODEL, "data")


def named_rows(run: Run) -> list[tuple[str, Row]]:
    """Return the rows, each with its method and the settings that tell it from the run's others."""
    siblings = defaultdict(list)
    for row in run.rows:
        siblings[row["task"], row.get("method"), row["metric"]].append(row.get("settings", {}))
    named = []
    for row in run.rows:
        own, others = (
            row.get("settings", {}),
            siblings[row["task"], row.get("method"), row["metric"]],
        )
        # The count of sequences follows from the length, and is shown as n.
        keys = [
            key
            for key in own
            if key != "sequences" and any(other.get(key) != own[key] for other in others)
        ]
        # Fingerprints are uninformative, so they are shown only if nothing else differs.
        telling = [key for key in keys if key not in HASHES] or keys
        notes = [f"{k}={own[k][:8] if k in HASHES else own[k]}" for k in telling]
        named.append((", ".join([row.get("method") or "", *notes]), row))
    return named


def task_label(row: Row) -> str:
    return row["task"] + (" (stand-in)" if row.get("settings", {}).get("stand_in") else "")


def _task_words(row: Row) -> str:
    return row["task"] if is_modified(row) else value_words(row["task"])


def _all_rows(runs: list[Run]) -> list[tuple[Run, Row]]:
    return [(run, row) for run in runs for row in run.rows]


def name_measure(exhibit: Exhibit, name: str, row: Row, ending: str = "") -> None:
    """Give the exhibit the words for the measure `name`, of which `row` is a value."""
    metric = value_words(row["metric"])
    task = task_label(row).replace(row["task"], _task_words(row), 1)
    if row["task"] in HELD_OUT:
        task = "Held-out"
    exhibit.names[name] = f"{task} {in_sentence(metric)}{ending}"
    exhibit.units[name] = capitalized(metric)
    # A score has one range on every task, but a perplexity does not.
    is_score = direction(row["metric"]) > 0
    exhibit.quantities[name] = metric if is_score else f"{task} {metric}"


def overview(runs: list[Run]) -> Exhibit:
    note = "The validation loss is that of the last step, in nats per token."
    exhibit = Exhibit("runs", "Runs", note, ("run",), "fact")
    for run in runs:
        last = run.metrics[-1] if run.metrics else {}
        facts = {
            "status": str(run.state),
            "parameters": run.record.get("parameters", 0),
            "context": run.context,
            "steps": last.get("step", 0),
            "tokens": last.get("tokens", 0),
            "corpus": corpus(run),
            "tokenizer": tokenizer(run),
        }
        for fact, value in (*facts.items(), ("val/loss", run.validation_loss())):
            exhibit.add(value, run=run.name, fact=fact)
    return exhibit


def loss_curves(runs: list[Run], keys: Sequence[str] | None = None) -> Exhibit:
    """The table has each run's curve, and the plot each arm's. `keys` tell the arms apart."""
    arms = arms_of(runs, keys)
    plot = Plot("step", _labels(arms), "loss", "nats", "curves", mean_over="run")
    exhibit = Exhibit("loss", "Loss curves", plot=plot)
    if any(len(run.metrics) > CURVE_POINTS for run in runs):
        exhibit.note = f"Neighbouring steps are averaged, to at most {CURVE_POINTS} points."
    for arm, run in [(own, run) for own in arms for run in own.runs]:
        of_parts = {key: None for row in run.metrics for key in row if key.startswith("val/loss/")}
        for key in ("train/loss", "val/loss", *of_parts):
            logged = np.array([(row["step"], row[key]) for row in run.metrics if key in row])
            # Cut alike for all of an arm's runs, so that one which stopped early can be averaged.
            longest = max(sum(key in row for row in other.metrics) for other in arm.runs)
            size = -(-longest // CURVE_POINTS) or 1
            for part in (logged[start : start + size] for start in range(0, len(logged), size)):
                mean = Estimate(float(part[:, 1].mean()), n=len(part))
                exhibit.add(mean, run=run.name, loss=key, step=int(part[-1, 0]), **arm.settings)
    return exhibit


def scores(runs: list[Run]) -> Exhibit:
    has_cuts = any("cut" in row for run in runs for row in run.rows)
    note = "Truncated counts the examples whose prompt was shortened." if has_cuts else ""
    if any(row["task"] == "position" for run in runs for row in run.rows):
        note = f"{note} In a Position row, the length is the end of a bucket of positions.".strip()
    rows = (*_row_labels(runs), "n", *COUNTS)
    exhibit = Exhibit("scores", "Scores", note, rows, "metric", names={"position": "Position"})
    for run in runs:
        for method, row in named_rows(run):
            labels = {"length": row.get("length") or "", "n": row.get("n")}
            labels |= {count: row.get(count, "") for count in COUNTS}
            labels |= {"task": task_label(row), "method": method, "metric": row["metric"]}
            exhibit.add(figure(row), run=run.name, **labels)
    add_caveats(exhibit, _all_rows(runs))
    return exhibit


def by_length(runs: list[Run], keys: Sequence[str] | None = None) -> Exhibit:
    """The table has each run's scores, and the plot each arm's. `keys` tell the arms apart."""
    arms = arms_of(runs, keys)
    plot = Plot("length", (*_labels(arms), "method"), "measure", log_x=True, mean_over="run")
    exhibit = Exhibit("length", "Results by context length", plot=plot)
    lengths, documents = defaultdict(set), defaultdict(set)
    for row in (row for run in runs for row in run.rows if row.get("length")):
        lengths[row["task"]].add(row["length"])
    for arm, run in [(own, run) for own in arms for run in own.runs]:
        for method, row in named_rows(run):
            if row.get("length") and len(lengths[row["task"]]) > 1:
                name = f"{task_label(row)} {row['metric']}"
                name_measure(exhibit, name, row, " by position" * (row["task"] == "position"))
                labels = {"run": run.name, "method": method, "length": row["length"]}
                exhibit.add(figure(row), measure=name, **labels, **arm.settings)
                if row["task"] == "position":
                    documents[name].add(row.get("n", 1))
    add_caveats(exhibit, (pair for pair in _all_rows(runs) if len(lengths[pair[1]["task"]]) > 1))
    if documents:
        count = quantity_range(set().union(*documents.values()), "document")
        exhibit.note = (
            f"Each score by position is over {count}, and is drawn at the end of its bucket."
        )
        if all(point.labels["measure"] in documents for point in exhibit.points):
            exhibit.title = "Results by position"
    if repeats := _strict_repeats(exhibit):
        exhibit.note += " The strict score is not drawn for a task where it equals the match score."
        exhibit.note = exhibit.note.strip()
    exhibit.plot = plot._replace(by_position=tuple(documents), without=("measure", repeats))
    return exhibit


def _strict_repeats(exhibit: Exhibit) -> tuple[str, ...]:
    """Return the `strict` measures whose every value is that of their task's `match`."""
    values = defaultdict(list)
    for point in exhibit.points:
        values[point.labels["measure"]].append(point.value)
    strict = [name for name in values if name.endswith(" strict")]
    return tuple(n for n in strict if values[n] == values.get(n.removesuffix("strict") + "match"))


def is_only_method(run: Run, method: str) -> bool:
    """Return whether a row's method goes without saying.

    Plain text is scored in one way, and a model that was trained from scratch can only answer in
    context.
    """
    return method == "lm" or (method == "icl" and bool(run.record) and not run.backbone)


def _row_labels(runs: list[Run]) -> tuple[str, ...]:
    is_moot = all(is_only_method(run, method) for run in runs for method, _ in named_rows(run))
    return ("run", "task", "length") if is_moot else ("run", "task", "method", "length")


def _labels(arms: list[Arm]) -> tuple[str, ...]:
    return tuple(distinct(key for arm in arms for key in arm.settings))


def needle_maps(runs: list[Run]) -> list[Exhibit]:
    exhibits: dict[str, Exhibit] = {}
    shown = defaultdict(list)
    note = "The match score by the needle's place in the context. Grey cells have no example."
    for run in runs:
        for method, row in named_rows(run):
            if row["metric"] != "match" or row.get("method") in CONTROLS:
                continue
            bins = defaultdict(list)
            for sample in run.results.samples(row):
                if "depth" in sample:
                    place = min(int(sample["depth"] * DEPTH_BINS), DEPTH_BINS - 1)
                    bins[place].append(sample["scores"]["match"])
            shown[row["task"]].append((run, row))
            for place in range(DEPTH_BINS) if bins else ():
                plot, task = Plot("length", ("depth",), "of", "match", "heat"), row["task"]
                title = f"{_task_words(row)} by needle depth and context length"
                new = Exhibit(f"depth-{task}", title, note, plot=plot)
                exhibits.setdefault(task, new).add(
                    estimate("match", bins[place]) if bins[place] else None,
                    of=f"{run.name}, {method}",
                    depth=f"{100 * place // DEPTH_BINS}-{100 * (place + 1) // DEPTH_BINS}%",
                    length=row["length"],
                )
    for task, exhibit in exhibits.items():
        add_caveats(exhibit, shown[task])
    return list(exhibits.values())


def predictions(runs: list[Run]) -> Exhibit:
    files = {(r.name, row.get("samples")): (r, m, row) for r in runs for m, row in named_rows(r)}
    stride = 1 + len(files) // PREDICTIONS_SHOWN
    note = (
        "Each row shows the first example of one evaluation. The others are in the run's samples/."
    )
    note += f" Only one evaluation in {stride} is listed." * (stride > 1)
    exhibit = Exhibit("predictions", "Predictions", note, _row_labels(runs), "part")
    for run, method, row in list(files.values())[::stride]:
        for sample in run.results.samples(row)[:1]:
            labels = {"task": task_label(row), "method": method, "length": row.get("length") or ""}
            for part in ("question", "answers", "prediction") if "prediction" in sample else ():
                value = sample.get(part, "")
                text = "; ".join(map(str, value)) if isinstance(value, list) else str(value)
                shown = text if len(text) <= 200 else f"{text[:100]} … {text[-100:]}"
                exhibit.add(shown, run=run.name, part=part, **labels)
    exhibit.names |= {row["task"]: row["task"] for _, row in _all_rows(runs) if is_modified(row)}
    return exhibit
