"""A task outside the package that builds its own tokens: say a line of letters again."""

import random
import string

from common.tasks.example import Example, Question
from common.tasks.prompts import Prompts
from common.tasks.task import Request, Split, Task


class Copying(Task):
    names = ("copying",)
    max_new_tokens = 16

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.count, self.settings = request.samples or 100, {"seed": request.seed}

    def example(self, split: Split, index: int, length: int | None) -> Example:
        generator = random.Random(f"{split}/{index}")
        line = "".join(generator.choices(string.ascii_lowercase, k=8))
        tokens = self.prompts.plain(f"{line}\n")
        return Example(line, (Question("", "", (line,)),), chat=False, tokens=tuple(tokens))

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        return {"exact": float(prediction.startswith(example.context))}
