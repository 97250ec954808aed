"""`mone eval eval=serving`: the time and memory of many questions about one context."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice, pairwise

from common.base.measure import describe_timing, kept_bytes, peak_bytes, seconds
from common.errors import UserError
from common.eval.command import Measurement
from common.eval.evaluation import Cell, Output
from common.eval.method import Method, Server
from common.eval.scoring import tasks_and_lengths
from common.runs.results import Row
from common.tasks.example import Example
from common.tasks.needles import RulerTask
from common.tasks.task import Request
from mone.baselines import require_reader


class Serving(Measurement):
    """Times questions one at a time. Every answer uses its whole token budget.

    So a method gains nothing by a short answer or a wrong one.

    Args:
        example: a length -> a context, with questions that are asked in turn.
        questions: the counts at which the totals are taken.
    """

    data_keys = RulerTask.data_keys

    def __init__(
        self,
        method: Method,
        example: Callable[[int], Example],
        max_new_tokens: int,
        questions: list[int],
    ) -> None:
        self.method, self.example, self.max_new_tokens = method, cache(example), max_new_tokens
        reader = require_reader(method.reader, "eval=serving")
        self.counts, self.device = sorted(questions), reader.device
        reader.stop = set()

    @classmethod
    def of(cls, method: Method, request: Request) -> list[Cell]:
        """The context is the first example of one of RULER's tasks, and a sample is a repeat."""
        require_reader(method.reader, "eval=serving")
        if request.controls or len(request.chosen(RulerTask.names)) > 1:
            raise UserError(
                "eval=serving times one method on one task.", "Give no controls, and one task."
            )
        pairs = tasks_and_lengths(RulerTask, method, replace(request, samples=1))
        task, lengths = pairs[0][0], [length for _, length in pairs if length]
        example = partial(task.example, task.test_split, 0)
        settings = method.describe() | task.settings | {"task": task.name}
        serving = cls(method, example, task.max_new_tokens, request.questions)
        return serving.cells(lengths, request.samples or 5, settings)

    def cells(self, lengths: list[int], repeats: int, settings: Row) -> list[Cell]:
        settings = settings | describe_timing(self.device)
        settings |= {"questions": self.counts, "answer_tokens": self.max_new_tokens}
        name, memory = self.method.names[-1], cache(self._memory)

        def score(length: int, _: list[int]) -> list[list[Row]]:
            # Memory is the same in every repeat, and measuring it warms up.
            return [[{"scores": memory(length) | self._time(length)}]]

        return [
            Cell("serving", [Output(name, length)], settings, repeats, 1, partial(score, length))
            for length in lengths
        ]

    def _time(self, length: int) -> Row:
        servers: list[Server] = []
        total = seconds(lambda: servers.append(self._serve(length)), self.device)
        figures = {"setup_seconds": total}
        for asked, count in pairwise([0, *self.counts]):
            total += seconds(partial(self._ask, servers[0], length, count - asked), self.device)
            figures[f"seconds@{count}"] = total
        return figures

    def _memory(self, length: int) -> Row:
        def peak(count: int) -> int:
            return peak_bytes(lambda: self._ask(self._serve(length), length, count), self.device)

        weights = sum(tensor.nbytes for tensor in self.method.weights())
        figures = {f"peak_mb@{count}": (weights + peak(count)) / 1e6 for count in self.counts}
        return figures | {"kept_mb": kept_bytes(partial(self._serve, length)) / 1e6}

    def _serve(self, length: int) -> Server:
        return self.method.serve(self.example(length).context, self.max_new_tokens)

    def _ask(self, server: Server, length: int, count: int) -> None:
        for question in islice(cycle(self.example(length).questions), count):
            server(question)
