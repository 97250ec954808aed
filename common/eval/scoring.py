"""The one loop that scores any method on any task.

task.example -> method.answer -> task.score -> a sample for each name that the method reports
"""

from dataclasses import replace
from functools import partial

from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.eval.method import InContext, Method
from common.eval.results import Row, corrections, merged
from common.tasks.example import Example
from common.tasks.items import open_task
from common.tasks.lengths import require_length
from common.tasks.task import Request, Task


def task_cells(kind: type[Task], method: Method, request: Request) -> list[Cell]:
    """Return a cell for each task and length, after validating all of them."""
    methods = method.with_controls() if request.controls else [method]
    asked = request.samples
    if asked and (extra := -asked % method.group):  # examples that only fill the last group
        request = replace(request, samples=asked + extra)
    cells = []
    for task, length in tasks_and_lengths(kind, method, request):
        if task.count < method.group:
            raise UserError(
                f"{task.name} has too few examples for {', '.join(method.names)}.",
                f"Give it at least {method.group}.",
            )
        _example(method, task, length, 0)
        cells.append(
            Cell(
                task.name,
                [Output(name, length) for each in methods for name in each.names],
                settings_of(method, task),
                asked if asked and task.count == request.samples else task.count,
                request.batch(method.tokens_held(length or task.typical_length)),
                partial(_score, methods, task, length),
            )
        )
    return cells


def generation_cells(kind: type[Task], model: LanguageModel, request: Request) -> list[Cell]:
    """Return the cells of a model that answers in context."""
    return task_cells(kind, InContext(model, model.method), replace(request, context=model.context))


def tasks_and_lengths(
    kind: type[Task], method: Method, request: Request
) -> list[tuple[Task, int | None]]:
    """Return the chosen tasks, each with each of its lengths."""
    if method.reads_any_length:
        request = replace(request, whole_documents=True)
    names = request.chosen(kind.names, kind.default_names)
    tasks = [open_task(kind, name, method.reader.prompts, request) for name in names]
    pairs = [
        (task, length)
        for task in tasks
        for length in request.lengths or [task.default_length(request.context)]
    ]
    for length in sorted({length for _, length in pairs if length is not None}):
        require_length("eval.lengths", length, {task.name: task.needs for task in tasks})
    return pairs


def settings_of(method: Method, task: Task) -> Row:
    fixes = corrections(**dict.fromkeys(task.corrections, True))
    return merged(fixes, method.describe(), task.settings)


def _example(method: Method, task: Task, length: int | None, index: int) -> tuple[Example, int]:
    """Also return the tokens of its whole prompt."""
    example = task.example(task.test_split, index, length)
    tokens = method.prompts.count(example)
    method.require_fit(tokens + task.room, f"Example {index} of {task.name}")
    return example, tokens


def _score(
    methods: list[Method], task: Task, length: int | None, indices: list[int]
) -> list[list[Row]]:
    size = methods[0].group
    # Whole groups, so that an answer does not depend on the batch. The last may wrap around.
    needed = sorted({index // size * size + offset for index in indices for offset in range(size)})
    drawn = {i: _example(methods[0], task, length, i % task.count) for i in needed}
    examples = [example for example, _ in drawn.values()]
    samples: dict[int, list[Row]] = {index: [] for index in needed}
    for method in methods:
        for index, answers in zip(needed, method.answer(examples, task.room), strict=True):
            example, tokens = drawn[index]
            facts = {"tokens": tokens} | example.facts()
            texts = [answers[name] for name in method.names]
            samples[index] += [
                facts | {"prediction": text, "scores": task.score(example, text)} for text in texts
            ]
    return [samples[index] for index in indices]
