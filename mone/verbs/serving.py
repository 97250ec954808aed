"""`mone eval eval=serving`: the time and memory of many questions about one context."""

from collections.abc import Callable
from functools import cache, partial
from itertools import cycle, islice, pairwise

from common.errors import require_number
from common.eval.evaluation import Cell, Output
from common.eval.results import Row
from common.measure import describe_timing, kept_bytes, peak_bytes, seconds
from common.tasks.example import Example
from common.tasks.task import as_list
from mone.methods import Method, Server


class Serving:
    """Questions come one at a time, and every answer takes all of its `room`.

    So a method gains nothing by a short answer or a wrong one.

    Args:
        example: a length -> a context, with questions that are asked in turn.
        questions: the counts at which the totals are taken.
    """

    def __init__(
        self, method: Method, example: Callable[[int], Example], room: int, questions: object
    ) -> None:
        for count in as_list(questions) or [None]:
            require_number("eval.questions", count, whole=True, at_least=1)
        self.method, self.example, self.room = method, cache(example), room
        self.counts, self.device = sorted(as_list(questions)), method.reader.device
        method.reader.stop = set()

    def cells(self, lengths: list[int], repeats: int, settings: Row) -> list[Cell]:
        settings = settings | describe_timing(self.device)
        settings |= {"questions": self.counts, "answer_tokens": self.room}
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
        return self.method.serve(self.example(length).context, self.room)

    def _ask(self, server: Server, length: int, count: int) -> None:
        for question in islice(cycle(self.example(length).questions), count):
            server(question)
