"""`data=niah_fwe`: the training split of RULER's tasks."""

from typing import Any

from common.base.plugins import call
from common.tasks.example import Example
from common.tasks.needles import RulerTask
from common.tasks.ruler import Ruler
from common.tasks.source import PROBES, TaskSource
from common.tasks.task import Request, Split, Task

# The name under which runs and model cards store this class.
STORED_NAME = "common.data.niah_fwe.NiahFwe"


class NiahFwe(TaskSource):
    """It takes the arguments of `TaskSource` and of `Ruler`. Its tasks share one haystack."""

    def __init__(self, *arguments: Any, **keys: Any) -> None:
        super().__init__(RulerTask, *arguments, **keys)
        self.ruler = call("data", Ruler, self.settings)

    def use_version(self, version: int) -> None:
        super().use_version(version)
        self.ruler.use_version(version)

    def open_task(self, name: str, samples: int = PROBES) -> Task:
        return RulerTask(name, self.prompts, Request(samples=samples), self.ruler)

    def probes(self, task: Task) -> list[object]:
        return [self.example(task.name, self.lengths[-1], index) for index in range(PROBES)]

    def example(self, task: str, length: int, index: int, seed: int = 0) -> Example:
        """Return a test example. Training has none of its keys or prose."""
        return self._task(task).example(Split("test", seed), index, length)
