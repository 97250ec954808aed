"""RULER's tasks, to evaluate and to train on."""

from collections.abc import Iterable

from common.config.data import RulerSettings
from common.data.held_out import HeldOut
from common.errors import UserError
from common.tasks.benchmarks import local_copy, local_file
from common.tasks.example import Example
from common.tasks.prompts import Prompts
from common.tasks.ruler import ALL_TASKS, KINDS, NEEDLES, RulerGenerator
from common.tasks.task import Request, Split, Task

RULERS_SAMPLES = 500


class RulerTask(Task):
    """RULER's tasks. The training split shares no keys or prose with the other splits.

    Args:
        generator: in place of the one that the request's `data` keys describe.
    """

    names = ALL_TASKS
    default_names = tuple(NEEDLES)
    trains = True
    data_keys = tuple(RulerSettings.model_fields)

    def __init__(
        self, name: str, prompts: Prompts, request: Request, generator: RulerGenerator | None = None
    ) -> None:
        super().__init__(name, prompts, request)
        self.generator = generator or _generator(name, request)
        self.max_new_tokens = self.generator.max_new_tokens(name)
        self.count = request.samples or RULERS_SAMPLES
        self.settings = {"seed": request.seed} | self.generator.describe(name)

    def example(self, split: Split, index: int, length: int | None) -> Example:
        assert length is not None
        seed, held_out = f"{split}/{index}", split.name != "train"
        return self.generator.example(self.name, length, seed, held_out, self.prompts.count)

    def held_out_texts(self) -> Iterable[str]:
        haystacks = self.generator.haystacks(self.name)
        return [text for haystack in haystacks for text in haystack.held_out_texts()]

    def keep_out(self, held: HeldOut) -> None:
        for haystack in self.generator.haystacks(self.name):
            haystack.keep_out(held)

    def needs(self, length: int) -> int:
        seeds = (f"{self.test_split}/{index}" for index in range(self.count))
        return self.generator.needs(self.name, length, seeds, self.prompts.count)


def _generator(name: str, request: Request) -> RulerGenerator:
    settings = request.settings(RulerSettings)
    # A haystack that is given is part of every task's settings, also where it has no prose.
    is_given = request.data.get("haystack") is not None
    needs_prose = name in KINDS and not KINDS[name].in_noise
    if settings.haystack == "essays" and (is_given or needs_prose) and request.data_dir is not None:
        settings = settings.model_copy(update={"haystack": local_essays(request.data_dir)})
    return request.read_once(RulerGenerator, settings)


def local_essays(data_dir: str) -> str:
    where = data_dir, "paul_graham_essays", "train"
    if (location := local_copy(*where)) is None:
        raise UserError(
            f"{local_file(*where)} does not exist.",
            "Save RULER's essays there, or give other prose: data.haystack=<file or folder>, "
            "or data.haystack=manual.",
        )
    return location
