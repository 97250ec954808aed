"""The tables and figures of the Proteus paper."""

from functools import partial

from common.cli.arguments import key_of
from common.config.data import task_keys
from common.eval.intervals import Estimate, mean_of
from common.eval.perplexity import bucket_edges
from common.report.exhibit import Best, Exhibit, Plot
from common.report.runs import Run, across, figure
from common.report.scores import task_label
from common.reproduce import plan as plans
from common.reproduce.plan import Plan, Target, listed, result, with_provenance
from common.tasks.benchmarks import COMMONSENSE, LONGBENCH, RECALL_QA
from common.tasks.ruler import NEEDLES
from proteus.schema.verbs import Scale

published = partial(plans.published, "proteus.paper")

BLOCKS = 16
MEMORIES = [(model, blocks) for model in ("hope", "comba", "titans") for blocks in (1, BLOCKS)]
LONG_CONTEXT = [("transformer", 1), *MEMORIES]
ALL_MODELS = [*LONG_CONTEXT, ("swla", 1), ("swla", BLOCKS), ("retnet", 1), ("deltanet", 1)]
# Table 1's columns: the task and the metric behind each.
PERPLEXITIES = {
    "wikitext_ppl": ("wikitext", "word_perplexity"),
    "lambada_ppl": ("lambada_openai", "perplexity"),
}
ACCURACIES = {
    "lambada": ("lambada_openai", "acc"),
    "piqa": ("piqa", "acc"),
    "hellaswag": ("hellaswag", "acc_norm"),
    "winogrande": ("winogrande", "acc"),
    "arc_easy": ("arc_easy", "acc"),
    "arc_challenge": ("arc_challenge", "acc_norm"),
    "social_iqa": ("social_iqa", "acc"),
    "boolq": ("boolq", "acc"),
}
CHANCE = dict(zip(ACCURACIES, (0.0, 0.5, 0.25, 0.5, 0.25, 0.25, 0.33, 0.62), strict=True))
ROWS = ("model", "blocks", "source")
BEST_MODEL = Best(("model", "blocks"))
OF_THE_MIXTURE = ("context", "batch_size", "micro_batch_size", "validation_samples", "cache_dir")


def trained(plan: Plan[Scale], model: str, blocks: int, size: str | None = None) -> list[Run]:
    size = size or plan.keys.sizes[0]
    arguments = f"size={size}", f"model={model}", f"schedule.blocks={blocks}"
    return plan.train(f"{size}-{model}-blocks{blocks}", *arguments)


def table1(plan: Plan[Scale]) -> list[Exhibit]:
    note = "The average is over the eight accuracies. Chance on BoolQ means always answering yes."
    plot = Plot("model", ("blocks", "source"), y="average accuracy", kind="dots")
    plot = plot._replace(only=("measure", "average"))
    title = "Table 1: language modelling and commonsense"
    table = Exhibit("table1", title, note, ROWS, "measure", plot)
    table.best = BEST_MODEL._replace(direction=lambda p: -1 if p["measure"] in PERPLEXITIES else 1)
    for model, blocks in ALL_MODELS:
        for size in plan.keys.sizes:
            runs = trained(plan, model, blocks, size)
            plan.evaluate(
                runs, "commonsense", "eval=commonsense", f"eval.tasks={listed(COMMONSENSE)}"
            )
            add = partial(table.add, model=model, blocks=blocks, source=f"ours, {size}")
            for column, (task, metric) in (PERPLEXITIES | ACCURACIES).items():
                add(result(runs, task, metric, method="icl"), measure=column)
            add(_average(runs, list(ACCURACIES.values())), measure="average")
        for row in published("table1", model=model, blocks=blocks):
            labels = {"model": model, "blocks": blocks, "source": f"published, {row['size']}"}
            for column in (*PERPLEXITIES, *ACCURACIES, "average"):
                value = float(row[column]) / (1 if column in PERPLEXITIES else 100)
                table.add_published(value, measure=column, **labels)
    for column, chance in CHANCE.items():
        table.add(Estimate(chance), model="chance", measure=column)
    return [with_provenance(table, plan, COMMONSENSE)]


def table2(plan: Plan[Scale]) -> list[Exhibit]:
    lengths = plan.keys.needle_lengths
    plot = Plot("length", ("model", "blocks"), "task", "match", log_x=True)
    table = Exhibit("table2", "Table 2: needles in a haystack", "", (*ROWS, "length"), "task", plot)
    table.best = BEST_MODEL
    for model, blocks in LONG_CONTEXT:
        runs, labels = _for_needles(plan, model, blocks), {"model": model, "blocks": blocks}
        asked = "eval=niah", f"eval.tasks={listed(NEEDLES)}", f"eval.lengths={listed(lengths)}"
        plan.evaluate(runs, "niah", *asked, defaults=plan.keys.needles)
        for length in lengths:
            for task in NEEDLES:
                score = result(runs, task, "match", method="icl", length=length)
                table.add(score, source="ours", length=length, task=task, **labels)
        for row in published("table2", **labels):
            for length in (4096, 8192, 16384):
                value = float(row[str(length)]) / 100
                table.add_published(value, length=length, task=row["task"], **labels)
    if plan.keys.needle_recipe:
        table.caveat = "Unlike the paper's, our models had needle tasks mixed into their training."
        seen = task_keys(runs[0].config.get("data", {})).get("tasks")
        table.note = (
            f"The training tasks were {', '.join(seen)}, with other keys and prose." if seen else ""
        )
    return [with_provenance(table, plan, NEEDLES)]


def _for_needles(plan: Plan[Scale], model: str, blocks: int) -> list[Run]:
    if not (recipe := plan.keys.needle_recipe):
        return trained(plan, model, blocks)
    size = plan.keys.sizes[0]
    arguments = f"size={size}", f"model={model}", f"schedule.blocks={blocks}"
    name = f"{size}-needles-{model}-blocks{blocks}"
    return plan.train(name, *arguments, defaults=recipe, moving=_to_the_text)


def _to_the_text(override: str) -> str:
    """Redirect an override of the corpus to the mixture's `text` part."""
    (section, _, key), value = key_of(override).partition("."), override.partition("=")[2]
    if section != "data" or key in OF_THE_MIXTURE:
        return override
    if not key:
        return f"data@data.sources.text={value}"
    return f"++data.sources.text.{key}={value}"


def table3(plan: Plan[Scale]) -> list[Exhibit]:
    limit = plan.keys.longbench_length
    longest = f"{limit} tokens" if limit else "the training context minus the new tokens"
    note = f"F1 scores. A prompt longer than {longest} loses its middle."
    plot = Plot("model", ("blocks",), y="average F1", kind="dots", only=("task", "average"))
    table = Exhibit("table3", "Table 3: LongBench", note, ROWS, "task", plot, best=BEST_MODEL)
    for model, blocks in MEMORIES:
        runs, labels = trained(plan, model, blocks), {"model": model, "blocks": blocks}
        asked = f"eval.tasks={listed(LONGBENCH)}", f"eval.lengths={limit or 'null'}"
        plan.evaluate(runs, "longbench", "eval=longbench", *asked)
        for task in LONGBENCH:
            table.add(result(runs, task, "f1", method="icl"), source="ours", task=task, **labels)
        average = _average(runs, [(task, "f1") for task in LONGBENCH])
        table.add(average, source="ours", task="average", **labels)
        for row in published("table3", **labels):
            for task in (*LONGBENCH, "average"):
                table.add_published(float(row[task]) / 100, task=task, **labels)
    return [with_provenance(table, plan, LONGBENCH)]


def figure2(plan: Plan[Scale]) -> list[Exhibit]:
    lengths, title = plan.keys.recall_lengths, "Figure 2: recall against context length"
    plot = Plot("length", ("model", "blocks"), "task", "contains", log_x=True)
    note = "The paper gives only a plot. A document that is shorter than the length is used whole."
    exhibit = Exhibit("figure2", title, note, ("task", "model", "blocks"), "length", plot)
    exhibit.best = BEST_MODEL
    models = {key: trained(plan, *key) for key in LONG_CONTEXT}
    for runs in models.values():
        asked = f"eval.tasks={listed(RECALL_QA)}", f"eval.lengths={listed(lengths)}"
        plan.evaluate(runs, "recall_qa", "eval=recall_qa", *asked)
    for task in RECALL_QA:
        rows = [row for run in plan.runs.values() if (row := run.row(task, "contains"))]
        for (model, blocks), runs in models.items():
            labels = {"task": max([task, *map(task_label, rows)]), "model": model, "blocks": blocks}
            for length in lengths:
                score = result(runs, task, "contains", method="icl", length=length)
                exhibit.add(score, length=length, **labels)
    return [with_provenance(exhibit, plan, RECALL_QA)]


def figure3(plan: Plan[Scale]) -> list[Exhibit]:
    note = "Titans on held-out text. The paper gives only a plot, where 16 blocks are best."
    plot = Plot("blocks", y="perplexity", log_x=True, only=("metric", "perplexity"))
    title = "Figure 3: perplexity against the number of blocks"
    exhibit = Exhibit("figure3", title, note, ("blocks",), "metric", plot)
    exhibit.best = Best(("blocks",), lambda _: -1)
    for blocks in plan.keys.figure3_blocks:
        plan.evaluate(runs := trained(plan, "titans", blocks), "perplexity", "eval=perplexity")
        for metric in ("perplexity", "bits_per_byte"):
            value = across([held_out(run, metric) for run in runs])
            exhibit.add(value, blocks=blocks, metric=metric)
    return [exhibit]


def figure4(plan: Plan[Scale]) -> list[Exhibit]:
    note = (
        "Titans on long held-out documents; a position is the end of its bucket. "
        "The paper gives only a plot, in which Proteus is lower throughout."
    )
    plot = Plot("position", ("model",), y="perplexity")
    exhibit = Exhibit(
        "figure4", "Figure 4: perplexity by position", note, ("position",), "model", plot
    )
    exhibit.best = Best(("model",), lambda _: -1)
    for model, blocks in (("base", 1), (f"{BLOCKS} blocks", BLOCKS)):
        runs = trained(plan, "titans", blocks)
        for end in by_position(plan, runs):
            score = result(runs, "position", "perplexity", method="lm", length=end)
            exhibit.add(score, position=end, model=model)
    return [exhibit]


def held_out(run: Run, metric: str) -> Estimate | None:
    """Return the held-out metric at the training context, ignoring other evaluated lengths."""
    return figure(run.row("perplexity", metric, method="lm", length=run.keys.get("data.context")))


def by_position(plan: Plan[Scale], runs: list[Run]) -> list[int]:
    """Ask for perplexity by position, and return the ends of its buckets."""
    length = plan.keys.position_length
    plan.evaluate(runs, "position", "eval=position", f"eval.lengths={length}")
    return bucket_edges(length)[1:]


def _average(runs: list[Run], columns: list[tuple[str, str]]) -> Estimate | None:
    """A run that lacks a task has no average."""
    means = []
    for run in runs:
        parts = [part for column in columns if (part := figure(run.row(*column, method="icl")))]
        means.append(mean_of(parts) if len(parts) == len(columns) else None)
    return across(means)


TARGETS: dict[str, Target] = {
    target.__name__: target for target in (table1, table2, table3, figure2, figure3, figure4)
}
