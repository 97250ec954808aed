"""`data=niah_fwe`: the training split of RULER's tasks."""

from common.config import data
from common.data.rules import RULES, DataRules
from common.tasks.needles import RulerTask
from common.tasks.ruler import RulerGenerator
from common.tasks.source import PROBES, TaskSource
from common.tasks.task import Request, Task


class NiahFwe(TaskSource):
    """Its tasks share one haystack."""

    def __init__(self, keys: data.NiahFwe, rules: DataRules = RULES) -> None:
        self.generator = RulerGenerator(keys, rules, keys.decoys)
        super().__init__(RulerTask, keys, rules)

    def open_task(self, name: str, samples: int = PROBES) -> Task:
        return RulerTask(name, self.prompts, Request(samples=samples), self.generator)

    def probes(self, task: Task) -> list[object]:
        return [task.example(task.test_split, index, self.lengths[-1]) for index in range(PROBES)]
