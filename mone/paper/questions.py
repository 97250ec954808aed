"""The `questions` study: natural questions, which the paper leaves to future work."""

from functools import partial

from common.report.exhibit import Exhibit, Plot
from common.reproduce.plan import Plan, listed, result, with_provenance
from mone.schema.verbs import Scale

# What scores each method, and the name of its rows.
METHODS = {"mone": "mone", "icl": "icl", "rag": "rag@4", "lora": "lora"}
CONTROLS = ("unwritten", "swapped")
SHORT = {"qa_sentence": "the answer's sentence", "qa_paragraph": "its paragraph"}
NOTE = (
    "lora has MoNe's adapters, examples and steps, with the context in its prompt. icl and rag are "
    "not trained. The controls unwritten and swapped show what can be guessed without the context."
)


def questions(plan: Plan[Scale]) -> list[Exhibit]:
    keys = plan.keys
    recipe = keys.questions_recipe
    lengths = keys.questions_lengths
    longbench = keys.questions_longbench
    usual = [key for key in keys.train if not key.startswith(("backbone", "recipe"))]
    train = partial(plan.train, usual=usual)
    ours = train("questions", defaults=recipe)
    lora = train("questions-lora", "method=lora", defaults=[*recipe, *keys.questions_lora])
    rows = ["eval=qa", *([f"data.path={keys.questions_path}"] if keys.questions_path else [])]
    suites = {
        "short contexts": [*rows, f"eval.tasks={listed(SHORT)}"],
        "documents": [*rows, "eval.tasks=[qa_document]", f"eval.lengths={listed(lengths)}"],
    }
    if longbench:
        suites["LongBench"] = ["eval=longbench", f"eval.tasks={listed(longbench)}"]
    own = {"mone": ["eval.controls=true"], "rag": ["method.k=4"]}
    for method in METHODS:
        for name, asked in suites.items():
            plan.evaluate(
                lora if method == "lora" else ours,
                f"{method} on {name}",
                *(f"method={method}", *asked, *own.get(method, ())),
                defaults=keys.rag if method == "rag" else (),
            )

    title = "Questions about a sentence or a paragraph"
    short = Exhibit("questions", title, NOTE, ("context", "metric"), "method")
    plot = Plot("length", ("method",), "metric", "score", log_x=True)
    title = "Questions about one paragraph among others"
    long = Exhibit("questions-length", title, NOTE, ("length", "metric"), "method", plot)
    other = Exhibit("questions-longbench", "LongBench's F1", NOTE, ("task",), "method")
    for method in (*METHODS.values(), *CONTROLS):
        runs = lora if method == "lora" else ours
        for metric in ("exact_match", "f1"):
            for task, context in SHORT.items():
                score = result(runs, task, metric, method=method)
                short.add(score, context=context, metric=metric, method=method)
            for length in lengths:
                score = result(runs, "qa_document", metric, method=method, length=length)
                long.add(score, length=length, metric=metric, method=method)
        for task in longbench:
            other.add(result(runs, task, "f1", method=method), task=task, method=method)
    sources = ((short, list(SHORT)), (long, ["qa_document"]), (other, longbench))
    return [with_provenance(exhibit, plan, tasks) for exhibit, tasks in sources if tasks]
