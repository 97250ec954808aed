"""The `questions` study: natural questions, which the paper leaves to future work."""

from functools import partial
from typing import NamedTuple

from common.report.exhibit import Exhibit, Plot
from common.report.runs import Run
from common.reproduce.plan import Plan, listed, result, with_provenance
from common.runs.results import STATE_BYTES
from mone.schema.verbs import Scale

CONTROLS = ("unwritten", "swapped")
EVICTING = ("streaming", "keydiff")
SHORT = {"qa_sentence": "the answer's sentence", "qa_paragraph": "its paragraph"}
FURTHER = ("qa_document", "qa_followed", "qa_absent")
METRICS = ("exact_match", "f1")
NOTE = (
    "lora trains adapters on MoNe's examples, with the context in its prompt, and the methods "
    "that end in -lora answer with it. icl and rag@4 are not trained. streaming and keydiff have a "
    "KV cache of the memory's size. The controls unwritten and swapped show what can be guessed "
    "without the context."
)
SHARED = (
    "Up to {} questions share a document, and the intervals treat them as independent. A declined "
    "question counts as wrong."
)


class Arm(NamedTuple):
    """One method of the study."""

    runs: list[Run]
    keys: tuple[str, ...] = ()  # of its evaluations. A control has none: it comes with `mone`.
    is_trained: bool = True
    larger_than: str | None = None  # the arm whose cache it has a multiple of


def questions(plan: Plan[Scale]) -> list[Exhibit]:
    keys, arms = plan.keys, _arms(plan)
    for name, arm in arms.items():
        for suite, asked in _suites(keys, arm).items() if arm.keys else ():
            defaults = keys.questions_rag if "method=rag" in arm.keys else ()
            plan.evaluate(arm.runs, f"{name} on {suite}", *arm.keys, *asked, defaults=defaults)
    usual = {name: arm for name, arm in arms.items() if not arm.larger_than}
    documents = ["qa_document"] if keys.questions_lengths else []
    sources = (
        (_short(usual), list(SHORT)),
        (_by_length(keys, usual), documents),
        (_by_state(keys, arms), documents),
        (_declining(keys, usual), FURTHER if keys.questions_further_lengths else ()),
        (_second_text(keys, usual), FURTHER[:2] if keys.questions_further_lengths else ()),
        (_longbench(keys, usual), keys.questions_longbench),
    )
    return [with_provenance(exhibit, plan, tasks) for exhibit, tasks in sources if tasks]


def _arms(plan: Plan[Scale]) -> dict[str, Arm]:
    """Add the two trainings, and return each method by the name of its rows."""
    keys, recipe = plan.keys, plan.keys.questions_recipe
    usual = [key for key in keys.train if not key.startswith(("backbone", "recipe"))]
    train = partial(plan.train, usual=usual)
    ours = train("questions", defaults=recipe)
    lora = train("questions-lora", "method=lora", defaults=[*recipe, *keys.questions_lora])
    arms = {
        "mone": Arm(ours, ("method=mone", "eval.controls=true")),
        "icl": Arm(ours, ("method=icl",), is_trained=False),
        "rag@4": Arm(ours, ("method=rag", "method.k=4"), is_trained=False),
        "lora": Arm(lora, ("method=lora",)),
    }
    for kind in ("bm25", "rag"):
        arms[f"{kind}-lora@4"] = Arm(lora, (f"method={kind}", "method.k=4", "adapters=true"))
    for kind in EVICTING:
        own = f"method={kind}", "adapters=true"
        arms[f"{kind}-lora"] = Arm(lora, own)
        for factor in keys.questions_cache_factors:
            sized = *own, f"method.factor={factor}", f"method.name={kind}-x{factor}"
            arms[f"{kind}-x{factor}-lora"] = Arm(lora, sized, larger_than=f"{kind}-lora")
    return arms | dict.fromkeys(CONTROLS, Arm(ours))


def _suites(keys: Scale, arm: Arm) -> dict[str, list[str]]:
    """Return by name the keys of an arm's evaluations."""
    rows = ["eval=qa", *([f"data.path={keys.questions_path}"] if keys.questions_path else [])]

    def documents(tasks: tuple[str, ...], lengths: list[int]) -> list[str]:
        shared = f"eval.questions_per_document={keys.questions_per_document}"
        return [*rows, f"eval.tasks={listed(tasks)}", f"eval.lengths={listed(lengths)}", shared]

    suites = {}
    if keys.questions_lengths:
        suites["documents"] = documents(("qa_document",), keys.questions_lengths)
    if arm.larger_than:
        return suites
    suites["short contexts"] = [*rows, f"eval.tasks={listed(SHORT)}"]
    if arm.is_trained and keys.questions_further_lengths:
        suites["other texts"] = documents(FURTHER, keys.questions_further_lengths)
    if keys.questions_longbench:
        suites["LongBench"] = ["eval=longbench", f"eval.tasks={listed(keys.questions_longbench)}"]
    return suites


def _short(arms: dict[str, Arm]) -> Exhibit:
    title = "Questions about a sentence or a paragraph"
    exhibit = Exhibit("questions", title, NOTE, ("context", "method"), "metric")
    for task, context in SHORT.items():
        for method, arm in arms.items():
            for metric in METRICS:
                score = result(arm.runs, task, metric, method=method)
                exhibit.add(score, context=context, metric=metric, method=method)
    return exhibit


def _by_length(keys: Scale, arms: dict[str, Arm]) -> Exhibit:
    plot = Plot("length", ("method",), "metric", "score", log_x=True)
    title, note = "Questions about one paragraph among others", _note(keys)
    exhibit = Exhibit("questions-length", title, note, ("metric", "method"), "length", plot)
    for metric in METRICS:
        for method, arm in arms.items():
            for length in keys.questions_lengths:
                score = result(arm.runs, "qa_document", metric, method=method, length=length)
                exhibit.add(score, length=length, metric=metric, method=method)
    return exhibit


def _by_state(keys: Scale, arms: dict[str, Arm]) -> Exhibit:
    note = (
        "The state is what a method keeps of a document: a memory, a KV cache, or the text and its "
        "index. The evicted caches also come in multiples of the memory's size. A method is listed "
        f"once it has been scored. {_note(keys)}"
    )
    plot = Plot("state", ("method",), "at", "f1", log_x=True)
    title, rows = "F1 against the size of the state", ("at", "method", "state")
    exhibit = Exhibit("questions-state", title, note, rows, "metric", plot)
    exhibit.names["state"] = "State (MB)"
    for length in keys.questions_lengths:
        for method, arm in arms.items():
            wanted = {"method": method, "length": length}
            row = arm.runs[0].row("qa_document", "f1", **wanted) or {}
            if STATE_BYTES in row:
                exhibit.add(
                    result(arm.runs, "qa_document", "f1", **wanted),
                    at=f"{length:,} tokens",
                    method=arm.larger_than or method,
                    state=float(f"{row[STATE_BYTES] / 1e6:.3g}"),
                    metric="f1",
                )
    return exhibit


def _declining(keys: Scale, arms: dict[str, Arm]) -> Exhibit:
    note = (
        "The fraction of the questions that get the answer unknown, or none. A model learns that "
        "answer only if its recipe sets data.absent_share."
    )
    exhibit = Exhibit("questions-declining", "Declining", note, ("length", "method"), "figure")
    figures = {
        "about other articles": ("qa_absent", "declined"),
        "about the document": ("qa_document", "wrongly_declined"),
    }
    return _with_further(exhibit, keys, arms, figures)


def _second_text(keys: Scale, arms: dict[str, Arm]) -> Exhibit:
    note = "F1 on the same questions about a text, alone and after a second one of its length."
    exhibit = Exhibit(
        "questions-second-text", "A second text", note, ("length", "method"), "figure"
    )
    figures = {"alone": ("qa_document", "f1"), "after a second text": ("qa_followed", "f1")}
    return _with_further(exhibit, keys, arms, figures)


def _with_further(
    exhibit: Exhibit, keys: Scale, arms: dict[str, Arm], figures: dict[str, tuple[str, str]]
) -> Exhibit:
    """Add the trained arms' values of `figures`, each a task and a metric."""
    trained = {method: arm for method, arm in arms.items() if arm.is_trained}
    for length in keys.questions_further_lengths:
        for method, arm in trained.items():
            for figure, (task, metric) in figures.items():
                score = result(arm.runs, task, metric, method=method, length=length)
                exhibit.add(score, length=length, method=method, figure=figure)
    return exhibit


def _longbench(keys: Scale, arms: dict[str, Arm]) -> Exhibit:
    exhibit = Exhibit("questions-longbench", "LongBench's F1", NOTE, ("method",), "task")
    for method, arm in arms.items():
        for task in keys.questions_longbench:
            exhibit.add(result(arm.runs, task, "f1", method=method), task=task, method=method)
    return exhibit


def _note(keys: Scale) -> str:
    return f"{NOTE} {SHARED.format(keys.questions_per_document)}"
