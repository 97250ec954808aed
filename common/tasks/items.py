"""The adapter for tasks that define `item`, and so tokenize and score their own examples."""

from dataclasses import dataclass, field
from typing import Any

from common.tasks.example import Example, Question
from common.tasks.prompts import Prompts
from common.tasks.recall_qa import split_cue
from common.tasks.task import Item, Request, Split, Task


def open_task(kind: type[Task], name: str, prompts: Prompts, request: Request) -> Task:
    """Return the task `name` of a class, with text examples whichever method the class defines."""
    task = kind(name, prompts, request)
    return task if kind.item is Task.item else ItemTask(task, name, prompts, request)


@dataclass(frozen=True)
class ItemExample(Example):
    item: Item = field(kw_only=True, repr=False, compare=False)

    def facts(self) -> dict[str, Any]:
        return self.item.facts

    def score(self, prediction: str) -> dict[str, float]:
        return self.item.score(prediction)


class ItemTask(Task):
    """In context, a model gets the item's own tokens.

    For the other methods the prompt is decoded, and the question is what follows the context.
    If the item names no context that is in its prompt, the question is the last line or sentence.
    """

    def __init__(self, task: Task, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.task, self.room, self.count = task, task.room, task.count
        self.settings, self.corrections = task.settings, task.corrections

    def example(self, split: Split, index: int, length: int | None) -> Example:
        item = self.task.item(index, length)
        context, question = self._parts(item)
        return ItemExample(
            context,
            (Question(question, "", ()),),
            separator="",
            chat=False,
            echoed=item.context,
            tokens=tuple(item.prompt),
            item=item,
        )

    def _parts(self, item: Item) -> tuple[str, str]:
        tokenizer = self.prompts.tokenizer
        text = tokenizer.decode(item.prompt)
        # A tokenizer may change white space, so the context is also sought as it comes out of it.
        for context in (item.context, tokenizer.decode(tokenizer.encode(item.context)).strip()):
            if context and context in text:
                before, _, question = text.partition(context)
                return before + context, question
        return split_cue(text)

    def default_length(self, context: int) -> int | None:
        return self.task.default_length(context)

    def needs(self, length: int) -> int:
        return self.task.needs(length)
