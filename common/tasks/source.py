"""A task's training split as a source of samples, with the loss on the answers alone.

In context, one sequence holds everything. For a memory, the context is a sequence of its own:

    in context    input_ids   context question answer question answer
                  targets     -       -        answer -        answer

    for a memory  context     context
                  input_ids   question answer question answer
"""

import hashlib
import random
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from common.base.loss import IGNORED
from common.base.plugins import build, call, find_subclass
from common.config import data
from common.data.held_out import HeldOut
from common.data.shards import DATA_VERSION
from common.data.source import Sample, Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.example import Example, TooShortError
from common.tasks.lengths import require_length
from common.tasks.prompts import trained_prompts
from common.tasks.task import Request, Split, Task, require_read

PROBES = 16  # examples per task, by which the lengths are checked and the data is fingerprinted


def build_source(keys: Mapping[str, Any]) -> Source:
    """Build the `data` keys' `_target_`, which is a `Source`, or a `Task` that trains."""
    kind = find_subclass("data", keys.get("_target_"), {}, (Source, Task))
    if issubclass(kind, Task | TaskSource):
        return build_task_source(keys)
    return build("data", keys, Source)


def build_task_source(keys: Mapping[str, Any]) -> "TaskSource":
    """The context goes into the prompt, unless `in_context` is false."""
    settings = {"in_context": True, **keys}
    kind = find_subclass("data", name := settings.pop("_target_", None), {}, (Source, Task))
    if issubclass(kind, Task):
        return call("data", TaskSource, {"chat": False} | settings, kind)
    if not issubclass(kind, TaskSource):
        raise UserError(
            f"{name} has no contexts and questions.", "Choose a task, such as data=niah_fwe."
        )
    return call("data", kind, settings)


class TaskSource(Source):
    """A task's training and validation splits, as a `Source`.

    Args:
        context, min_context, length_step: an example's length is one of `context`,
            `context - length_step` and so on, down to `min_context`.
        tasks: names of `kind`, taken in turn; one that is listed twice gets twice the samples.
        questions: how many of an example's questions to ask, one after another.
        easy_samples, easy_context: training begins with this many samples of the first task, at
            that length.
        chat: put questions into the tokenizer's chat template.
        in_context: put the context before the question, rather than into `Sample.context`.
        settings: the task's own, which it finds in `Request.data`.
    """

    def __init__(
        self,
        kind: type[Task],
        /,
        context: int,
        validation_samples: int,
        min_context: int | None = None,
        length_step: int = 1,
        tasks: list[str] | None = None,
        questions: int = 1,
        easy_samples: int = 0,
        easy_context: int = 1024,
        chat: bool = True,
        in_context: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(context, validation_samples)
        if not kind.trains:
            raise UserError(f"{kind.__name__} has no training split.", "Choose another data=.")
        require_read(kind, settings)
        min_context = context if min_context is None else min_context
        tasks = list(kind.default_names or kind.names) if tasks is None else tasks
        data.NiahFwe.check_values(
            "data.", min_context=min_context, length_step=length_step, questions=questions
        )
        data.NiahFwe.check_values("data.", easy_samples=easy_samples, easy_context=easy_context)
        if not (isinstance(tasks, list) and tasks and all(task in kind.names for task in tasks)):
            raise UserError(f"data.tasks={tasks} is not a list of {', '.join(kind.names)}.")
        self.kind, self.tasks, self.settings = kind, tasks, settings
        self.lengths = range(context, min(min_context, context) - 1, -length_step)
        self.easy_samples, self.easy_context = easy_samples, easy_context
        self.questions, self.chat, self.in_context = questions, chat, in_context
        self.answers_are_spans = kind.answers_are_spans
        self._shared: dict[Any, Any] = {}
        self.length_step, self.version = length_step, DATA_VERSION

    def use_version(self, version: int) -> None:
        self.version = version

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.prompts = trained_prompts(tokenizer, self.chat)
        self._task = cache(self.open_task)
        # A step asks for each of its samples twice: to count the targets, and to train.
        self._sample = lru_cache(4096)(self._build_sample)

    def open_task(self, name: str, samples: int = PROBES) -> Task:
        request = Request(
            samples=samples,
            data=self.settings,
            questions=self.questions,
            data_version=self.version,
            for_training=True,
            shared=self._shared,
        )
        return self.kind(name, self.prompts, request)

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        # The tokenizer is saved with the model, and records the format.
        if self.version == 1:
            tokenizer.prompt_format, tokenizer.start = 1, []
        self.use_tokenizer(tokenizer)
        self._require_lengths()
        probes = [probe for name in self.tasks for probe in self.probes(self._task(name))]
        return hashlib.sha256(repr([tokenizer.fingerprint, probes]).encode()).hexdigest()

    def held_out(self) -> HeldOut:
        texts = (text for name in set(self.tasks) for text in self._task(name).held_out_texts())
        return HeldOut.of(map(str.encode, texts))

    def keep_out(self, held: HeldOut) -> None:
        for name in set(self.tasks):
            self._task(name).keep_out(held)

    def probes(self, task: Task) -> list[object]:
        """Return what stands for a task's data in the fingerprint."""
        examples = (task.example(Split("train"), i, self.lengths[-1]) for i in range(PROBES))
        return [task.settings, *examples, *filter(None, [task.training_digest()])]

    def train_sample(self, seed: int, index: int) -> Sample:
        return self._sample(Split("train", seed), index)

    def validation_sample(self, index: int) -> Sample:
        return self._sample(Split("validation"), index)

    def validation_example(self, index: int) -> Example:
        return self._example(Split("validation"), index)

    def _require_lengths(self) -> None:
        """Refuse a length that is too short before the training, not in the middle."""

        def needs(name: str, least: int) -> int:
            # A `min_context` between two lengths stands for the greater.
            return self._task(name).needs(least + max(0, self.context - least) % self.length_step)

        keys = "data.min_context, and as data.context if that is less"
        require_length(keys, self.lengths[-1], {name: partial(needs, name) for name in self.tasks})
        if self.easy_samples:
            first = self.open_task(self.tasks[0], samples=1)
            require_length("data.easy_context", self.easy_context, {first.name: first.needs})

    def _example(self, split: Split, index: int) -> Example:
        name = self.tasks[index % len(self.tasks)]
        length = random.Random(f"{split}/{index}").choice(self.lengths)
        if split.name == "train" and index < self.easy_samples:
            name, length = self.tasks[0], self.easy_context
        while True:
            try:
                return self._task(name).example(split, index, length)
            except TooShortError as error:
                # Rare long keys should not end a run whose lengths suit the others.
                length = error.shortest

    def _build_sample(self, split: Split, index: int) -> Sample:
        example, prompts = self._example(split, index), self.prompts
        tokens: list[int] = []
        targets: list[int] = []
        for question in example.questions[: self.questions]:
            with_context = self.in_context and not tokens
            prompt = prompts.of(example) if with_context else prompts.alone(example, question)
            answer = prompts.answer(question)
            tokens += prompt + answer
            targets += [IGNORED] * len(prompt) + answer
        context = None if self.in_context else np.array(prompts.plain(example.context))
        return Sample(np.array(tokens[:-1]), np.array(targets[1:]), context)
