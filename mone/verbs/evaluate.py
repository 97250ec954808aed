"""`mone eval`: score a method on a run's own tasks, at any length."""

import re
from functools import partial
from itertools import product
from typing import Any

from common.data.niah_fwe import NiahFwe
from common.errors import UserError
from common.eval.evaluation import Cell, Output, evaluate, open_results
from common.eval.ranks import Ranks
from common.eval.results import Row
from common.limits import require_limits
from common.plugins import build, call, find
from common.run_folder import RunFolder
from common.tasks.lengths import require_length
from common.tasks.needles import RulerTask, local_essays
from common.tasks.ruler import ALL_TASKS
from common.tasks.task import Request
from mone.methods import FromMemory, Method
from mone.model.loading import DESCRIPTION, read_description
from mone.verbs.serving import Serving
from mone.verbs.write_ask import open_reader

PAPERS_NEEDLES = ("niah_single_2", "niah_multikey_1")


def command(config: dict[str, Any]) -> None:
    require_limits(config)
    settings = dict(config["eval"])
    kind = find("evaluation", settings.pop("_target_", None), {})
    if kind not in (RulerTask, Serving):
        raise UserError(
            "MoNe is scored on RULER's tasks.", "Use eval=niah, fwe, niah_fwe or serving."
        )
    questions = settings.pop("questions", None) if kind is Serving else None
    request = call("eval", Request, settings)
    tasks = request.chosen(ALL_TASKS, PAPERS_NEEDLES)
    if kind is Serving and (request.controls or len(tasks) > 1):
        raise UserError(
            "eval=serving times one method on one task.", "Give no controls, and one task."
        )
    if not re.fullmatch(r"[\w.-]{1,64}", str(config["method"]["name"])):
        raise UserError(f"method.name={config['method']['name']} is not a plain word.")
    ranks = Ranks(config["device"], config["trainer"])
    reader = open_reader(config | {"device": ranks.device})
    results = open_results(config["out"] or config["run"])
    trained = read_description(RunFolder(config["run"]).final_model(DESCRIPTION, "mone"))["data"]
    changes = {key: value for key, value in config["data"].items() if value is not None}
    if request.data_dir is not None and (trained | changes)["haystack"] == "essays":
        changes["haystack"] = local_essays(request.data_dir)
    source = call("data", NiahFwe, trained | changes)
    source.use_tokenizer(reader.tokenizer)
    lengths = request.lengths or [source.context]
    method = _build_method(config["method"] | {"reader": reader}, request.controls)
    count = 1 if kind is Serving else request.samples or 100
    drawn = count + count % 2 * ("swapped" in method.names)  # memories are swapped in pairs
    needs = {task: partial(source.needs, task, drawn, request.seed) for task in tasks}
    for length in sorted(lengths):
        require_length("eval.lengths", length, needs)

    notes = {"model": reader.fingerprint, "seed": request.seed} | method.corrections()
    notes |= {k: v for k, v in config["method"].items() if k not in ("_target_", "name", "k")}
    if kind is Serving:
        example = partial(source.example, tasks[0], index=0, seed=request.seed)
        serving = Serving(method, example, source.ruler.room_for(tasks[0]), questions)
        notes |= source.ruler.describe(tasks[0]) | {"task": tasks[0]}
        evaluate(serving.cells(lengths, request.samples or 5, notes), results, ranks)
        return
    cells = [
        Cell(
            task,
            [Output(name, length) for name in method.names],
            notes | source.ruler.describe(task),
            count,
            request.batch(method.tokens_held(length)),
            partial(_score, method, source, task, length, request.seed),
        )
        for task, length in product(tasks, lengths)
    ]
    evaluate(cells, results, ranks)


def _build_method(options: dict[str, Any], controls: bool) -> Method:
    if controls and options["_target_"] != f"{FromMemory.__module__}.{FromMemory.__name__}":
        raise UserError(f"method={options['name']} has no controls.", "Leave out eval.controls.")
    return build("method", options | ({"controls": True} if controls else {}), Method)


def _score(
    method: Method, source: NiahFwe, task: str, length: int, seed: int, indices: list[int]
) -> list[list[Row]]:
    # Examples swap memories in fixed pairs, whatever the batch.
    partners = {index ^ 1 for index in indices} if "swapped" in method.names else set()
    examples = {i: source.example(task, length, i, seed) for i in sorted({*indices, *partners})}
    answers = method.answer(list(examples.values()), source.ruler.room_for(task))
    answered, scored = dict(zip(examples, answers, strict=True)), []
    for index in indices:
        example, texts = examples[index], [answered[index][name] for name in method.names]
        facts = {"tokens": method.prompts.count(example)} | example.facts()
        scored.append([facts | {"prediction": t, "scores": example.score(t)} for t in texts])
    return scored
