"""RULER's tasks, to evaluate and to train on."""

from collections.abc import Iterable
from dataclasses import fields

from common.data.held_out import HeldOut
from common.errors import UserError
from common.tasks.benchmarks import local_copy, local_file
from common.tasks.example import Example
from common.tasks.prompts import Prompts
from common.tasks.ruler import ALL_TASKS, KINDS, NEEDLES, Ruler
from common.tasks.task import Request, Split, Task

RULERS_SAMPLES = 500


class RulerTask(Task):
    """RULER's tasks. The training split shares no keys or prose with the other splits.

    Args:
        ruler: in place of the one that the request's `data` keys describe.
    """

    names = ALL_TASKS
    default_names = tuple(NEEDLES)
    trains = True
    data_keys = tuple(field.name for field in fields(Ruler))

    def __init__(
        self, name: str, prompts: Prompts, request: Request, ruler: Ruler | None = None
    ) -> None:
        super().__init__(name, prompts, request)
        self.ruler, self.seed = ruler or _ruler(name, request), request.seed
        self.room, self.count = self.ruler.room_for(name), request.samples or RULERS_SAMPLES
        self.settings = {"seed": self.seed} | self.ruler.describe(name)

    def example(self, split: Split, index: int, length: int | None) -> Example:
        assert length is not None
        seed, held_out = f"{split}/{index}", split.name != "train"
        return self.ruler.example(self.name, length, seed, held_out, self.prompts.count)

    def held_out_texts(self) -> Iterable[str]:
        return [text for each in self.ruler.haystacks(self.name) for text in each.held_out_texts()]

    def keep_out(self, held: HeldOut) -> None:
        for haystack in self.ruler.haystacks(self.name):
            haystack.keep_out(held)

    def needs(self, length: int) -> int:
        seeds = (f"{self.test_split}/{index}" for index in range(self.count))
        return self.ruler.needs(self.name, length, seeds, self.prompts.count)


def _ruler(name: str, request: Request) -> Ruler:
    keys = RulerTask.data_keys
    settings = {k: v for k, v in request.data.items() if k in keys and v is not None}
    # A haystack that is given is part of every task's settings, also where it has no prose.
    needs_prose = name in KINDS and not KINDS[name].in_noise
    wants_essays = settings["haystack"] == "essays" if "haystack" in settings else needs_prose
    if wants_essays and request.data_dir is not None:
        settings["haystack"] = local_essays(request.data_dir)
    ruler = Ruler(**settings)
    ruler.use_version(request.data_version)
    return request.shared.setdefault(ruler, ruler)  # so that the tasks read their haystack once


def local_essays(data_dir: str) -> str:
    where = data_dir, "paul_graham_essays", "train"
    if (location := local_copy(*where)) is None:
        raise UserError(
            f"{local_file(*where)} does not exist.",
            "Save RULER's essays there, or give other prose: data.haystack=<file or folder>, "
            "or data.haystack=manual.",
        )
    return location
