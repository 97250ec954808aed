"""RULER's tasks, with the context in the prompt."""

from dataclasses import fields

from common.errors import UserError
from common.tasks.benchmarks import local_copy, local_file
from common.tasks.prompts import Prompts
from common.tasks.ruler import ALL_TASKS, KINDS, NEEDLES, Ruler
from common.tasks.task import Item, Request, Task

RULERS_SAMPLES = 500


class RulerTask(Task):
    names = ALL_TASKS
    default_names = tuple(NEEDLES)

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        keys = {field.name for field in fields(Ruler)}
        settings = {k: v for k, v in request.data.items() if k in keys and v is not None}
        needs_prose = name in KINDS and not KINDS[name].in_noise
        if needs_prose and request.data_dir is not None and "haystack" not in settings:
            settings["haystack"] = local_essays(request.data_dir)
        self.ruler, self.seed = Ruler(**settings), request.seed
        self.room, self.count = self.ruler.room_for(name), request.samples or RULERS_SAMPLES
        self.settings = {"seed": self.seed} | self.ruler.describe(name)

    def needs(self, length: int) -> int:
        seeds = (f"{self.seed}/{index}" for index in range(self.count))
        return self.ruler.needs(self.name, length, seeds, self.prompts.count)

    def item(self, index: int, length: int | None) -> Item:
        assert length is not None
        seed, prompts = f"{self.seed}/{index}", self.prompts
        example = self.ruler.example(self.name, length, seed, True, prompts.count)
        prompt = prompts.in_context(example.context, example.question)
        return Item(prompt, example.score, example.facts(), example.body)


def local_essays(data_dir: str) -> str:
    where = data_dir, "paul_graham_essays", "train"
    if (location := local_copy(*where)) is None:
        raise UserError(
            f"{local_file(*where)} does not exist.",
            "Save RULER's essays there, or give other prose: data.haystack=<file or folder>, "
            "or data.haystack=manual.",
        )
    return location
