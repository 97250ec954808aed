"""The tables and figures of the MoNe paper."""

from collections.abc import Sequence
from functools import partial

from common.report.exhibit import Best, Exhibit, Plot
from common.report.runs import Run
from common.reproduce import plan as plans
from common.reproduce.plan import Plan, Target, listed, result, with_provenance
from mone.schema.verbs import Scale
from mone.verbs.cost import PHASES

published = partial(plans.published, "mone.paper")

TASKS = {"s_niah": "niah_single_2", "mk_niah": "niah_multikey_1", "fwe": "fwe"}
RAG = ("rag@1", "rag@4", "rag@8")
PAPERS_LENGTHS = (4096, 8192, 16384, 32768, 49152, 65536, 98304, 131072)
CONVENTION = (
    "As in the paper's in-context figures, a FLOP is one multiply-add, and attention counts as its "
    "full square."
)
COUNTED = "Scale: the paper's, counted from the shape of Qwen2.5-0.5B."
METRICS = ("tflops", "peak_gb", "seconds")


def trained(plan: Plan[Scale], layers: int | None = None, segment: int | None = None) -> list[Run]:
    return plan.train(*variant(plan, layers, segment))


def evaluate(
    plan: Plan[Scale],
    runs: list[Run],
    method: str,
    tasks: list[str],
    *more: str,
    lengths: Sequence[int] = (),
) -> None:
    lengths = lengths or plan.keys.lengths
    asked = f"eval.tasks={listed(tasks)}", f"eval.lengths={listed(lengths)}"
    defaults = plan.keys.rag if method == "rag" else []
    name = f"{method} on {', '.join(tasks)}"
    plan.evaluate(runs, name, f"method={method}", *asked, *more, defaults=defaults)


def table1(plan: Plan[Scale]) -> list[Exhibit]:
    note = (
        "RULER's match score. As in the paper, rag is the best of its three K, picked on these "
        "scores. The controls unwritten and swapped should be at chance, and echo copies the start "
        "of the context."
    )
    plot = Plot("length", ("method",), "task", "match", log_x=True, without=("method", RAG))
    title = "Table 1: needles and frequent words"
    table = Exhibit("table1", title, note, ("task", "length", "source"), "method", plot)
    table.best = Best(("method",))
    runs_of = _table1_runs(plan)
    for name, task in TASKS.items():
        runs, lengths = runs_of[task]
        for length in lengths:
            score = partial(result, runs, task, "match", length=length)
            by_k = [found for method in RAG if (found := score(method=method))]
            best = max(by_k, key=lambda found: found.value) if len(by_k) == len(RAG) else None
            for method in ("icl", "rag", "mone", "unwritten", "swapped", "echo", *RAG):
                value = best if method == "rag" else score(method=method)
                table.add(value, task=name, length=length, source="ours", method=method)
        for row in published("table1", task=name):
            for method in ("icl", "rag", "mone"):
                labels = {"task": name, "length": int(row["length"]), "method": method}
                table.add_published(float(row[method]) if row[method] else None, **labels)
    return [with_provenance(table, plan, list(TASKS.values()))]


def _table1_runs(plan: Plan[Scale]) -> dict[str, tuple[list[Run], list[int]]]:
    """Return by task its runs, and the lengths at which they are scored."""
    keys, (*needles, words) = plan.keys, TASKS.values()
    if keys.table1_recipe and not plan.is_given("backbone", "recipe"):
        lengths, limit = keys.table1_lengths, keys.table1_baselines_up_to
        models = [(plan.train("needles", defaults=keys.table1_recipe), [*needles, words])]
        if for_words := keys.table1_words_recipe:
            apart = plan.train("words", f"data.tasks=[{words}]", defaults=for_words)
            models = [(models[0][0], needles), (apart, [words])]
    else:
        models, lengths, limit = [(trained(plan), [*needles, words])], keys.lengths, None
    short = [length for length in lengths if length <= (limit or length)]
    for runs, tasks in models:
        evaluate(plan, runs, "mone", tasks, "eval.controls=true", lengths=lengths)
        for method in ("icl", "rag") if short else ():
            evaluate(plan, runs, method, tasks, lengths=short)
        evaluate(plan, runs, "echo", tasks, lengths=lengths)
    return {task: (runs, lengths) for runs, tasks in models for task in tasks}


def table2(plan: Plan[Scale]) -> list[Exhibit]:
    rows, title = ("length", "method", "phase", "source"), "Table 2: FLOPs and peak memory"
    table = Exhibit("table2", title, CONVENTION, rows, "metric", scale=COUNTED)
    counted = _counted(plan)
    for length in (32768, 131072):
        for phase, methods in PHASES.items():
            for method in methods:
                labels = {"length": length, "method": method, "phase": phase}
                flops = result([counted], phase, "tflops", method=method, length=length)
                table.add(flops, source="ours", metric="tflops", **labels)
                for row in published("table2", **labels):
                    for metric in ("tflops", "peak_gb"):
                        value = float(row[metric]) if row[metric] else None
                        table.add_published(value, metric=metric, **labels)
    measured = Exhibit("table2-measured", f"{title}, as run here", "", rows[:3], "metric")
    return [table, _add_measured(measured, plan)]


def figure2(plan: Plan[Scale]) -> list[Exhibit]:
    plot = Plot("length", ("method", "phase"), "metric", log_x=True, log_y=True, published=True)
    title = "Figure 2: cost against length"
    exhibit = Exhibit("figure2", title, CONVENTION, plot=plot, scale=COUNTED)
    counted = _counted(plan)
    for phase, methods in PHASES.items():
        for method in methods:
            labels = {"method": method, "phase": phase, "metric": "tflops"}
            for length in PAPERS_LENGTHS:
                flops = result([counted], phase, "tflops", method=method, length=length)
                exhibit.add(flops, length=length, **labels)
            for row in published("table2", method=method, phase=phase):
                exhibit.add_published(float(row["tflops"]), length=int(row["length"]), **labels)
    measured = Exhibit("figure2-measured", f"{title}, as run here", plot=plot)
    return [exhibit, _add_measured(measured, plan)]


def figure4(plan: Plan[Scale]) -> list[Exhibit]:
    settings, task = plan.keys, TASKS["mk_niah"]
    plot = Plot("length", ("layers", "segment"), "metric", log_x=True)
    rows, title = ("source", "layers", "segment", "length"), "Figure 4: layers and segments"
    note = f"The memory is in the last layers. The FLOPs are for writing. {CONVENTION}"
    exhibit = Exhibit("figure4", title, note, rows, "metric", plot)
    variants = [(layers, settings.segments[0]) for layers in settings.layers]
    variants += [(settings.layers[0], segment) for segment in settings.segments[1:]]
    for layers, segment in variants:
        evaluate(plan, runs := trained(plan, layers, segment), "mone", [task])
        name, *keys = variant(plan, layers, segment)
        cost = plan.job(f"cost/{name}", "cost", *keys, f"lengths={listed(settings.lengths)}")
        for length in settings.lengths:
            add = partial(exhibit.add, source="ours", layers=layers, segment=segment, length=length)
            add(result(runs, task, "match", method="mone", length=length), metric="mk_niah")
            add(result([cost], "write", "tflops", length=length), metric="tflops")
    for row in published("figure4"):
        labels = {key: int(row[key]) for key in rows[1:]}
        for metric in ("mk_niah", "tflops"):
            exhibit.add_published(
                float(row[metric]) if row[metric] else None, metric=metric, **labels
            )
    return [with_provenance(exhibit, plan, [task])]


def variant(
    plan: Plan[Scale], layers: int | None = None, segment: int | None = None
) -> tuple[str, ...]:
    """Return a model's name, and then its keys."""
    layers, segment = layers or plan.keys.layers[0], segment or plan.keys.segments[0]
    return (
        f"layers{layers}-segment{segment}",
        f"memory.layers={layers}",
        f"memory.segment={segment}",
    )


def _counted(plan: Plan[Scale]) -> Run:
    return plan.job("cost/qwen2.5-0.5b", "cost", f"lengths={listed(PAPERS_LENGTHS)}", scaled=False)


def _add_measured(exhibit: Exhibit, plan: Plan[Scale]) -> Exhibit:
    lengths, (_, *keys) = plan.keys.lengths, variant(plan)
    run = plan.job("cost/measured", "cost", *keys, f"lengths={listed(lengths)}", "measure=true")
    for length in lengths:
        for phase, methods in PHASES.items():
            for method in methods:
                for metric in METRICS:
                    value = result([run], phase, metric, method=method, length=length)
                    exhibit.add(value, length=length, method=method, phase=phase, metric=metric)
    if row := run.row("total", "seconds"):
        exhibit.note = (
            "The backbone {backbone[name]} on {device} (threads: {threads}): a question of "
            "{question_tokens} tokens, and an answer of {answer_tokens}. Peak memory counts "
            "tensors, including the float32 weights."
        ).format(**row["settings"])
    return exhibit


TARGETS: dict[str, Target] = {
    target.__name__: target for target in (table1, table2, figure2, figure4)
}
