"""A language model on tasks that it answers by continuing a prompt."""

from functools import partial

from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.eval.results import Row, corrections
from common.tasks.lengths import require_length
from common.tasks.task import Item, Request, Task

WHOLE_DOCUMENT = 4096  # tokens, as a guess for the size of a batch


def generation_cells(kind: type[Task], model: LanguageModel, request: Request) -> list[Cell]:
    names = request.chosen(kind.names, kind.default_names)
    tasks, cells = {name: kind(name, model.prompts, request) for name in names}, []
    lengths = request.lengths or [task.default_length(model.context) for task in tasks.values()]
    for length in sorted({length for length in lengths if length is not None}):
        require_length("eval.lengths", length, {name: task.needs for name, task in tasks.items()})
    for name, task in tasks.items():
        methods = [model.method, "echo"] if request.controls else [model.method]
        settings = _settings(model, task)
        for length in request.lengths or [task.default_length(model.context)]:
            _item(model, task, length, 0)  # a length that cannot work is refused before any work
            outputs = [Output(method, length) for method in methods]
            score = partial(_score, model, task, length, request.controls)
            batch = request.batch(length or WHOLE_DOCUMENT)
            cells.append(Cell(name, outputs, settings, task.count, batch, score))
    return cells


def _settings(model: LanguageModel, task: Task) -> Row:
    chat = model.prompts.frame is not None
    applies = {"chat_tokens": chat, "unbatched": not model.takes_batches}
    fixed = corrections(**dict.fromkeys(task.corrections, True), **applies)
    return model.settings | task.settings | ({"chat": True} if chat else {}) | fixed


def _item(model: LanguageModel, task: Task, length: int | None, index: int) -> Item:
    item = task.item(index, length)
    model.require_fit(len(item.prompt) + task.room, f"Example {index} of {task.name}")
    return item


def _score(
    model: LanguageModel, task: Task, length: int | None, echo: bool, indices: list[int]
) -> list[list[Row]]:
    items = [_item(model, task, length, index) for index in indices]
    answers = model.generate([item.prompt for item in items], task.room)
    scored = []
    for item, answer in zip(items, answers, strict=True):
        texts = [answer, model.prompts.opening(item.context, task.room)] if echo else [answer]
        facts = {"tokens": len(item.prompt)} | item.facts
        scored.append([facts | {"prediction": text, "scores": item.score(text)} for text in texts])
    return scored
