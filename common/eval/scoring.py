"""The one loop that scores any method on any task.

task.example -> method.answer -> task.score -> a sample for each name that the method reports
"""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.intervals import Estimate, estimate
from common.eval.method import OVERFLOWED, Answers, Method
from common.runs.results import STATE_BYTES, Row
from common.tasks.example import Example
from common.tasks.lengths import require_length
from common.tasks.task import CANDIDATES, Request, Task

MOST_TOKENS = 2**15  # in a batch, with its padding
PASSAGE = 40  # characters on each side of an answer


def task_cells(kind: type[Task], method: Method, request: Request) -> list[Cell]:
    """Return a cell for each task and length, after validating all of them."""
    methods = method.with_controls() if request.controls else [method]
    asked = request.samples
    if asked and method.swaps:  # which context an example gets must not depend on their number
        request = replace(request, samples=max(asked + asked % 2, CANDIDATES))
    cells = []
    for task, length in tasks_and_lengths(kind, method, request):
        scorer = _Scorer(methods, task, length, by_tokens=request.batch_size is None)
        scorer.check(0)
        cells.append(
            Cell(
                task=task.name,
                outputs=[Output(name, length) for each in methods for name in each.names],
                settings=method.describe() | task.settings,
                count=min(asked, task.count) if asked and method.swaps else task.count,
                batch=request.batch(method.tokens_held(length or task.typical_length)),
                score=scorer.score,
                summarize=scorer.summarize,
                skipped=task.skipped,
                # `swapped` takes a neighbour's context, which its batch writes anyway.
                sort_key=None if method.swaps else task.sort_key,
            )
        )
    return cells


def tasks_and_lengths(
    kind: type[Task], method: Method, request: Request
) -> list[tuple[Task, int | None]]:
    """Return the chosen tasks, each with each of its lengths."""
    if method.reads_any_length:
        request = replace(request, whole_documents=True)
    names = request.chosen(kind.names, kind.default_names)
    tasks = [kind.open(name, method.reader.prompts, request) for name in names]
    pairs: list[tuple[Task, int | None]] = [(task, n) for task in tasks for n in request.lengths]
    pairs = pairs or [(task, task.default_length(request.context)) for task in tasks]
    for length in sorted({length for _, length in pairs if length is not None}):
        require_length("eval.lengths", length, {task.name: task.needs for task in tasks})
    return pairs


class _Scorer:
    """Scores one task at one length.

    Args:
        by_tokens: split a batch whose examples turn out to be longer than is typical.
    """

    def __init__(self, methods: list[Method], task: Task, length: int | None, by_tokens: bool):
        self.methods, self.task, self.length, self.by_tokens = methods, task, length, by_tokens
        self.example = cache(self._draw)

    def check(self, index: int) -> None:
        """Refuse an example that cannot be scored."""
        self._tokens(index)
        if self.methods[0].swaps:
            self._other_context(index)

    def score(self, indices: list[int]) -> list[list[Row]]:
        tokens = {index: self._tokens(index) for index in indices}
        samples: dict[int, list[Row]] = {index: [] for index in indices}
        for batch in self._batches(tokens):
            examples = list(map(self.example, batch))
            for method in self.methods:
                answered = zip(batch, examples, self._answer(method, batch, examples), strict=True)
                for index, example, answers in answered:
                    facts = {"tokens": tokens[index]} | method.facts(example)
                    if (kept := method.state_bytes(example, tokens[index])) is not None:
                        facts[STATE_BYTES] = kept
                    texts = (answers[name] for name in method.names)
                    samples[index] += [facts | self._sample(example, text) for text in texts]
        self.example.cache_clear()  # or each finished cell would keep its long contexts
        return [samples[index] for index in indices]

    def summarize(self, samples: list[Row]) -> dict[str, Estimate]:
        by_metric = defaultdict(list)
        for sample in samples:
            for metric, score in self.task.further_scores(sample).items():
                by_metric[metric].append(score)
        return {metric: estimate(metric, scores) for metric, scores in by_metric.items()}

    def _draw(self, index: int) -> Example:
        return self.task.example(self.task.test_split, index, self.length)

    def _tokens(self, index: int) -> int:
        """Return the length of an example's whole prompt, unless the method cannot take it."""
        method, task = self.methods[0], self.task
        tokens = method.prompts.count(self.example(index))
        method.require_fit(tokens + task.max_new_tokens, f"Example {index} of {task.name}")
        return tokens

    def _batches(self, tokens: dict[int, int]) -> list[list[int]]:
        batches: list[list[int]] = []
        longest = 0
        for index, count in tokens.items():
            held = self.methods[0].tokens_held(count)
            longest = max(longest, held)
            if not batches or (self.by_tokens and longest * (len(batches[-1]) + 1) > MOST_TOKENS):
                batches.append([])
                longest = held
            batches[-1].append(index)
        return batches

    def _answer(self, method: Method, batch: list[int], examples: list[Example]) -> Answers:
        if not method.swaps:
            return method.answer(examples, self.task.max_new_tokens)
        others = list(map(self._other_context, batch))
        return method.answer_swapped(examples, others, self.task.max_new_tokens)

    def _other_context(self, index: int) -> str:
        example, count = self.example(index), self.task.count
        # Any two long documents have a paragraph in common that holds an answer such as "two".
        # So the question's own paragraph decides where that leaves none, or would cost more writes.
        narrowed = [replace(example, context=example.source)] if example.source else []
        for judged in narrowed if narrowed and example.is_shared else [example, *narrowed]:
            for other in self.task.swap_candidates(index, self.length):
                if not gives_away(context := self.example(other).context, judged):
                    return context
        raise UserError(
            f"The control `swapped` has no other context for example {index} of {self.task.name}: "
            f"each of the first {min(count, CANDIDATES)} holds the passage with its answer.",
            "Add rows about other contexts, or give a shorter length. Or leave out eval.controls, "
            "and use method=unwritten as the control.",
        )

    def _sample(self, example: Example, text: str) -> Row:
        sample = example.facts() | {"prediction": text, "scores": self.task.score(example, text)}
        if text != OVERFLOWED:
            return sample
        return sample | {"scores": dict.fromkeys(sample["scores"], 0.0), "overflowed": True}


def gives_away(context: str, example: Example) -> bool:
    """Whether `context` is the example's own, or has a passage that holds its answer there."""
    if context == example.context:
        return True
    answer = next(iter(example.question.answers), "")
    passages = {
        paragraph[max(0, found.start() - PASSAGE) : found.end() + PASSAGE]
        for paragraph in example.context.split("\n\n")
        if answer and answer in context
        for found in re.finditer(re.escape(answer), paragraph)
    }
    return any(passage in context for passage in passages - {answer})
