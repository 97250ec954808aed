"""A task outside the package that also trains: look up where somebody lives.

context    Ada lives in Oslo. Eva lives in Lima. Ivo lives in Bern.
question   Eva lives in
answer     Lima
"""

import random

from common.tasks.example import Example, Question
from common.tasks.prompts import Prompts
from common.tasks.task import Request, Split, Task

PEOPLE = ("Ada", "Eva", "Ivo", "Kim", "Max", "Noa", "Pia", "Uma")
CITIES = ("Baku", "Bern", "Doha", "Kyiv", "Lima", "Oslo", "Riga", "Rome")


class Lookup(Task):
    names = ("lookup",)
    trains = True
    max_new_tokens = 8

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        super().__init__(name, prompts, request)
        self.count, self.settings = request.samples or 100, {"seed": request.seed}

    def example(self, split: Split, index: int, length: int | None) -> Example:
        generator = random.Random(f"{split}/{index}")
        homes = {person: generator.choice(CITIES) for person in generator.sample(PEOPLE, 3)}
        context = " ".join(f"{person} lives in {city}." for person, city in homes.items())
        asked = generator.choice(list(homes))
        return Example(context, (Question(f"{asked} lives in", "", (homes[asked],)),))

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        return {"exact": float(prediction.strip() == example.question.answers[0])}
