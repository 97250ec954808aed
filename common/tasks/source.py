"""A task's training split as a source of samples, with the loss on the answers alone.

In context, one sequence holds everything. For a memory, the context is a sequence of its own:

    in context    input_ids   context question answer question answer
                  targets     -       -        answer -        answer

    for a memory  context     context
                  input_ids   question answer question answer
"""

import hashlib
import random
from collections.abc import Hashable
from functools import cache, lru_cache, partial

import numpy as np

from common.base.loss import IGNORED
from common.config.data import Tasks
from common.data.held_out import HeldOut
from common.data.rules import RULES, DataRules
from common.data.source import Sample, Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.example import Example, TooShortError
from common.tasks.lengths import require_length
from common.tasks.prompts import trained_prompts
from common.tasks.task import Request, Split, Task, require_read

PROBES = 16  # examples per task, by which the lengths are checked and the data is fingerprinted


class TaskSource(Source):
    """A task's training and validation splits, as a `Source`."""

    def __init__(self, kind: type[Task], keys: Tasks, rules: DataRules = RULES) -> None:
        super().__init__(keys.context, keys.validation_samples)
        if not kind.trains:
            raise UserError(f"{kind.__name__} has no training split.", "Choose another data=.")
        require_read(kind, keys.model_extra or ())
        self.tasks = keys.tasks or list(kind.default_names or kind.names)
        if not set(self.tasks) <= set(kind.names):
            raise UserError(f"data.tasks={self.tasks} is not a list of {', '.join(kind.names)}.")
        self.kind, self.keys, self.rules = kind, keys, rules
        shortest = min(keys.shortest_context, keys.context)
        self.lengths = range(keys.context, shortest - 1, -keys.length_step)
        self.chat, self.easy_samples = keys.chat, keys.easy_samples
        self.in_context = not keys.keeps_context_apart
        self.answers_are_spans = kind.answers_are_spans
        self._shared: dict[Hashable, object] = {}

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.prompts = trained_prompts(tokenizer, self.chat)
        self._task = cache(self.open_task)
        # A step asks for each of its samples twice: to count the targets, and to train.
        self._sample = lru_cache(4096)(self._build_sample)

    def open_task(self, name: str, samples: int = PROBES) -> Task:
        request = Request(
            samples=samples,
            data=self.keys.task_settings(),
            questions_per_example=self.keys.questions,
            rules=self.rules,
            for_training=True,
            shared=self._shared,
        )
        return self.kind.open(name, self.prompts, request)

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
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
            gap = max(0, self.context - least) % self.keys.length_step
            return self._task(name).needs(least + gap)

        keys = "data.min_context, and as data.context if that is less"
        require_length(keys, self.lengths[-1], {name: partial(needs, name) for name in self.tasks})
        if self.easy_samples:
            first = self.open_task(self.tasks[0], samples=1)
            require_length("data.easy_context", self.keys.easy_context, {first.name: first.needs})

    def _example(self, split: Split, index: int) -> Example:
        name = self.tasks[index % len(self.tasks)]
        length = random.Random(f"{split}/{index}").choice(self.lengths)
        if split.name == "train" and index < self.easy_samples:
            name, length = self.tasks[0], self.keys.easy_context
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
        for question in example.questions[: self.keys.questions]:
            with_context = self.in_context and not tokens
            prompt = prompts.of(example) if with_context else prompts.alone(example, question)
            answer = prompts.answer(question)
            tokens += prompt + answer
            targets += [IGNORED] * len(prompt) + answer
        context = None if self.in_context else np.array(prompts.plain(example.context))
        return Sample(np.array(tokens[:-1]), np.array(targets[1:]), context)
