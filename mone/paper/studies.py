"""Studies beyond the MoNe paper: the memory's capacity, ablations and serving cost."""

import math
import re
from functools import partial

from common.base.terminal import quantity
from common.errors import UserError
from common.report.exhibit import Exhibit, Plot
from common.report.runs import Run
from common.reproduce.plan import PAIRED, Plan, Target, change, listed, result, with_provenance
from common.tasks.ruler import PROBES
from mone.paper.targets import TASKS, evaluate, variant
from mone.schema.verbs import Scale

NEEDLES = {name: TASKS[name] for name in ("s_niah", "mk_niah")}
SHOWN = ("mone", "icl", "swapped")
OVER_SEEDS = "The swapped control should be at chance. Intervals are 95% t-intervals over seeds."
SECTION = re.compile(r"(memory|loss)\.")  # left out of a switch's name
QUESTIONS = (1, 10, 100)


def capacity(plan: Plan[Scale]) -> list[Exhibit]:
    settings, runs = plan.keys, _trained(plan)
    if odd := [count for count in settings.facts if f"facts_{count}" not in PROBES]:
        raise UserError(f"mone.facts has {odd[0]}.", "Give powers of two from 1 to 256.")
    tasks, length = [f"facts_{count}" for count in settings.facts], settings.facts_length
    note = f"The match score for one of the facts in a context of {length:,} tokens. {OVER_SEEDS}"
    plot = Plot("facts", ("method",), y="match", log_x=True)
    held = Exhibit("capacity", "How many facts a memory holds", note, ("facts",), "method", plot)
    _probe(plan, runs, tasks, [length])
    for count, task in zip(settings.facts, tasks, strict=True):
        for method in SHOWN:
            score = result(runs, task, "match", method=method, length=length)
            held.add(score, facts=count, method=method)

    note = f"The fact comes first, and the rest of the context is written after it. {OVER_SEEDS}"
    plot = Plot("length", ("method",), "followed by", "match", log_x=True)
    rows = ("followed by", "length")
    kept = Exhibit("capacity-retention", "The oldest fact", note, rows, "method", plot)
    followers = {"oldest_of_1": "filler alone", "oldest_of_16": "filler and 15 facts"}
    note = (
        "A key gets two values, and the later one is correct. No model was trained on this task. "
        f"{OVER_SEEDS}"
    )
    plot, rows = plot._replace(panel="answer", y="fraction of the answers"), ("answer", "length")
    corrected = Exhibit("capacity-correction", "A corrected fact", note, rows, "method", plot)
    _probe(plan, runs, [*followers, "corrected"], settings.lengths)
    for length in settings.lengths:
        for method in SHOWN:
            labels = {"length": length, "method": method}
            for task, later in followers.items():
                kept.add(result(runs, task, "match", **labels), **labels, **{"followed by": later})
            for metric, answer in (("strict", "the later value"), ("stale", "the earlier value")):
                corrected.add(result(runs, "corrected", metric, **labels), answer=answer, **labels)
    sources = ((held, tasks), (kept, list(followers)), (corrected, ["corrected"]))
    return [with_provenance(exhibit, plan, own) for exhibit, own in sources]


def fairness(plan: Plan[Scale]) -> list[Exhibit]:
    note = "lora has MoNe's adapters, examples and steps, with the context in its prompt."
    baselines = {"lora": (_trained(plan, "lora", "method=lora"), "lora")}
    baselines["icl"] = _trained(plan), "icl"
    if odd := [keys for keys in plan.keys.switches if "=" not in keys]:
        raise UserError(f"mone.switches has `{odd[0]}`.", "Give key=value for each variant.")
    switched = {
        SECTION.sub("", keys.split()[0]): (
            _trained(plan, re.sub(r"[^\w.]+", "-", SECTION.sub("", keys)), *keys.split()),
            "mone",
        )
        for keys in plan.keys.switches
    }
    switches = "Each variant was trained with one of the recipe's switches flipped."
    return [
        _compared(plan, "fairness", "MoNe against an equally trained baseline", note, baselines),
        _compared(plan, "fairness-switches", "MoNe's switches", switches, switched),
    ]


def proteus(plan: Plan[Scale]) -> list[Exhibit]:
    note = "The memory's hidden units open block by block, over the segments of a training context."
    variants = {
        f"{count} blocks": (_trained(plan, f"blocks{count}", f"memory.blocks={count}"), "mone")
        for count in plan.keys.blocks
    }
    return [_compared(plan, "proteus", "MoNe with Proteus' blocks", note, variants)]


def serving(plan: Plan[Scale]) -> list[Exhibit]:
    """Time does not depend on what was learned, so one seed will do."""
    runs, lengths = _trained(plan, first_seed=True), plan.keys.serving_lengths
    asked = "eval=serving", f"eval.lengths={listed(lengths)}", f"eval.questions={listed(QUESTIONS)}"
    repeats = f"eval.samples={plan.keys.serving_repeats}"
    methods = {"mone": "mone", "icl": "icl", "rag": "rag@4"}
    for method in methods:
        own = ["method.k=4", *plan.keys.rag] if method == "rag" else []
        plan.evaluate(
            runs, f"serving with {method}", f"method={method}", *asked, defaults=[repeats, *own]
        )
    rows = [row for row in runs[0].rows if row["task"] == "serving"]
    methods["rag"] = next((r["method"] for r in rows[::-1] if "@" in r["method"]), methods["rag"])

    note = (
        "Totals include the one-time work on the context: writing it, filling icl's prefix cache, "
        "or embedding its chunks. Peak memory counts tensors, including the weights. Kept memory "
        "is what stays between questions, excluding the weights. Intervals are bootstrapped over "
        "the repeats."
    )
    for row in rows[-1:]:
        how = " On {device} (threads: {threads}); answers take {answer_tokens} tokens."
        note += how.format(**row["settings"])
    plot = Plot("questions", ("method",), "at", "seconds", log_x=True, log_y=True)
    title, labels = "Many questions about one context", ("at", "method", "questions")
    costs = Exhibit("serving", title, note, labels, "metric", plot._replace(only=("metric", "s")))
    note = "Extrapolated linearly from the mean setup time and the mean time per answer."
    even = Exhibit("serving-break-even", "When MoNe is faster", note, ("length",), "against")
    for length in lengths:
        lines = {}
        for name, method in methods.items():
            measured = partial(result, runs, "serving", method=method, length=length)
            for count in QUESTIONS:
                add = partial(costs.add, at=f"{length:,} tokens", method=method, questions=count)
                add(measured(f"seconds@{count}"), metric="s")
                add(measured(f"peak_mb@{count}"), metric="peak MB")
                add(measured("kept_mb"), metric="kept MB")
            setup, total = measured("setup_seconds"), measured(f"seconds@{QUESTIONS[-1]}")
            if setup and total:
                lines[name] = setup.value, (total.value - setup.value) / QUESTIONS[-1]
        for name in ("icl", "rag"):
            known = {"mone", name} <= lines.keys()
            verdict = break_even(lines["mone"], lines[name]) if known else None
            even.add(verdict, length=length, against=methods[name])
    return [costs, even]


def break_even(ours: tuple[float, float], theirs: tuple[float, float]) -> str:
    """Say for how many questions ours is faster. Each argument is (setup time, answer time)."""
    dearer_setup, saved_per_question = ours[0] - theirs[0], theirs[1] - ours[1]
    wins_first = saved_per_question > dearer_setup
    if saved_per_question == 0 or wins_first == (saved_per_question > 0):
        return "always" if wins_first else "never"
    even = dearer_setup / saved_per_question
    if wins_first:
        return f"up to {quantity(math.ceil(even) - 1, 'question')}"
    return f"from {math.floor(even) + 1:,} questions"


def _compared(
    plan: Plan[Scale], name: str, title: str, note: str, variants: dict[str, tuple[list[Run], str]]
) -> Exhibit:
    """Compare each variant, given as its runs and its method, with plain MoNe."""
    plot = Plot("length", ("variant",), "task", "match", "dots", only=("figure", "match"))
    note = f"{note} Each difference is the variant minus mone. {PAIRED}"
    rows = ("task", "length", "variant")
    exhibit, base = Exhibit(name, title, note, rows, "figure", plot), _trained(plan)
    variants = {"mone": (base, "mone")} | variants
    for runs, method in variants.values():
        evaluate(plan, runs, method, list(NEEDLES.values()))
    for task_name, task in NEEDLES.items():
        for length in plan.keys.lengths:
            for label, (runs, method) in variants.items():
                add = partial(exhibit.add, task=task_name, length=length, variant=label)
                add(result(runs, task, "match", method=method, length=length), figure="match")
                if label != "mone":
                    methods = {"method": method, "base_method": "mone"}
                    gap = change(base, runs, task, "match", length=length, **methods)
                    add(gap, figure="difference")
    return with_provenance(exhibit, plan, NEEDLES.values())


def _probe(plan: Plan[Scale], runs: list[Run], tasks: list[str], lengths: list[int]) -> None:
    evaluate(plan, runs, "mone", tasks, "eval.controls=true", lengths=lengths)
    evaluate(plan, runs, "icl", tasks, lengths=lengths)


def _trained(plan: Plan[Scale], label: str = "", *keys: str, first_seed: bool = False) -> list[Run]:
    """With no recipe of their own, the studies share Table 1's run."""
    (name, *usual), recipe = variant(plan), plan.keys.study_recipe
    name = "-".join(filter(None, ["study" if recipe else "", name, label]))
    seeds = plan.keys.study_seeds[: 1 if first_seed else None]
    return plan.train(name, *usual, *keys, seeds=seeds, defaults=recipe)


STUDIES: dict[str, Target] = {
    study.__name__: study for study in (capacity, fairness, serving, proteus)
}
