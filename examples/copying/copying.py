"""A task outside the package: say a line of letters again."""

import random
import string

from common.tasks.prompts import Prompts
from common.tasks.task import Item, Request, Task


class Copying(Task):
    names = ("copying",)
    room = 16

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.count, self.settings = request.samples or 100, {"seed": request.seed}

    def item(self, index: int, length: int | None) -> Item:
        generator = random.Random(f"{self.settings['seed']}/{index}")
        line = "".join(generator.choices(string.ascii_lowercase, k=8))
        return Item(
            self.prompts.plain(f"{line}\n"),
            lambda prediction: {"exact": float(prediction.startswith(line))},
            {"answers": [line]},
            context=line,
        )
