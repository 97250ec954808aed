"""`mone eval`: score a method on a run's own tasks, at any length."""

import re
from itertools import product
from typing import Any

from tqdm import tqdm

from common.data.niah_fwe import NiahFwe
from common.errors import UserError, require_number, require_switch
from common.eval.results import Results, Row
from common.plugins import build, call
from common.run_folder import RunFolder
from common.tasks.ruler import TASKS
from mone.commands import open_reader
from mone.loading import DESCRIPTION, read_description
from mone.methods import FromMemory, Method


def command(config: dict[str, Any]) -> None:
    settings, reader = config["eval"], open_reader(config)
    run = RunFolder(config["run"])
    changes = {key: value for key, value in config["data"].items() if value is not None}
    source = call(
        "data", NiahFwe, read_description(run.final_model(DESCRIPTION, "mone"))["data"] | changes
    )
    tasks = _as_list(settings["tasks"])
    lengths = _as_list(source.context if settings["lengths"] is None else settings["lengths"])
    require_number("eval.seed", settings["seed"], whole=True, at_least=0)
    require_switch("eval.controls", settings["controls"])
    if not re.fullmatch(r"[\w.-]{1,64}", str(config["method"]["name"])):
        raise UserError(f"method.name={config['method']['name']} is not a plain word.")
    for task in tasks:
        if task not in TASKS:
            raise UserError(f"There is no task named {task}.", f"Choose from {', '.join(TASKS)}.")
    for key, value in (("samples", settings["samples"]), *(("lengths", n) for n in lengths)):
        require_number(f"eval.{key}", value, whole=True, at_least=1)
    out = RunFolder(config["out"]) if config["out"] else run
    out.require_writable()
    results = Results(out.path)
    results.rows()
    source.use_tokenizer(reader.tokenizer)
    for task in tasks:  # a length that is too short is refused now, not after the others
        source.example(task, min(lengths), 0)
    options = config["method"] | {"reader": reader}
    if settings["controls"]:
        if options["_target_"] != f"{FromMemory.__module__}.{FromMemory.__name__}":
            raise UserError(
                f"method={options['name']} has no controls.", "Leave out eval.controls."
            )
        options["controls"] = True
    method = build("method", options, Method)

    notes = {
        "model": reader.fingerprint,
        "seed": settings["seed"],
        "not_ruler": source.ruler.changes(),
    }
    notes |= {k: v for k, v in config["method"].items() if k not in ("_target_", "name", "k")}
    for task, length in product(tasks, lengths):
        scored = _score(method, source, task, length, settings["samples"], settings["seed"])
        for name, samples in scored.items():
            rows = results.add(task, name, length, samples, notes)
            figures = (
                f"{r['metric']} {r['value']:.2f} ({r['low']:.2f} to {r['high']:.2f})" for r in rows
            )
            print(f"{task:<16}{length:>7} tokens  {name:<10}{'  '.join(figures)}", flush=True)
    if changed := source.ruler.changes():
        print(f"Not RULER's settings: {', '.join(f'{k}={v}' for k, v in changed.items())}")


def _score(
    method: Method, source: NiahFwe, task: str, length: int, count: int, seed: int
) -> dict[str, list[Row]]:
    examples = [source.example(task, length, index, seed) for index in range(count)]
    answers = method.answer(examples, source.ruler.room_for(task))
    scored: dict[str, list[Row]] = {}
    progress = tqdm(answers, f"{task} at {length}", count, leave=False, unit="example", delay=2)
    for index, (example, answered) in enumerate(zip(examples, progress, strict=True)):
        facts: Row = {"id": index, "tokens": source.prompts.count(example)}
        facts |= {"question": example.question.text, "answers": example.question.answers}
        for name, prediction in answered.items():
            sample = facts | {"prediction": prediction, "scores": example.score(prediction)}
            scored.setdefault(name, []).append(sample)
    return scored


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]
