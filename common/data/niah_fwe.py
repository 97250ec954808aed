"""RULER's tasks as training data, with the loss on the answers alone."""

import hashlib
import random
from functools import lru_cache, partial
from typing import Any

import numpy as np

from common.data.source import Sample, Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError, require_number
from common.loss import IGNORED
from common.plugins import call
from common.tasks.example import Example, TooShortError
from common.tasks.lengths import require_length
from common.tasks.prompts import trained_prompts
from common.tasks.ruler import ALL_TASKS, Ruler

PROBES = 16


class NiahFwe(Source):
    """Args:
    context, min_context, length_step: an example's length is one of `context`,
        `context - length_step` and so on, down to `min_context`.
    tasks: taken in turn; name one twice for twice the share.
    easy_samples, easy_context: training begins with so many samples of the first task, at
        that length.
    questions: how many of an example's needles to ask for, one after another.
    chat: put questions into the tokenizer's chat template.
    in_context: put the context before the question, rather than into `Sample.context`.
    settings: those of `Ruler`.
    """

    def __init__(
        self,
        context: int,
        validation_samples: int,
        min_context: int,
        length_step: int,
        tasks: list[str],
        questions: int = 1,
        easy_samples: int = 0,
        easy_context: int = 1024,
        chat: bool = True,
        in_context: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(context, validation_samples)
        require_number("data.min_context", min_context, whole=True, at_least=1)
        require_number("data.length_step", length_step, whole=True, at_least=1)
        require_number("data.questions", questions, whole=True, at_least=1)
        require_number("data.easy_samples", easy_samples, whole=True, at_least=0)
        require_number("data.easy_context", easy_context, whole=True, at_least=1)
        self.easy_samples, self.easy_context = easy_samples, easy_context
        if not (isinstance(tasks, list) and tasks and all(task in ALL_TASKS for task in tasks)):
            raise UserError(f"data.tasks={tasks} is not a list of {', '.join(ALL_TASKS)}.")
        self.length_step, self.began_with_format_1 = length_step, False
        self.lengths = range(context, min(min_context, context) - 1, -length_step)
        self.tasks, self.questions, self.chat, self.in_context = tasks, questions, chat, in_context
        self.ruler = call("data", Ruler, settings)
        # A step asks for each of its samples twice: to count the targets, and to train.
        self._sample = lru_cache(4096)(self._build_sample)

    def use_version(self, version: int) -> None:
        self.ruler.use_version(version)
        self.began_with_format_1 = version == 1

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        if self.began_with_format_1:  # the tokenizer is saved with the model, and tells its readers
            tokenizer.prompt_format, tokenizer.start = 1, []
        self.use_tokenizer(tokenizer)
        self._require_lengths()
        probes = [self.example(t, self.lengths[-1], i) for t in self.tasks for i in range(PROBES)]
        return hashlib.sha256(repr([tokenizer.fingerprint, probes]).encode()).hexdigest()

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        self.prompts = trained_prompts(tokenizer, self.chat)

    def needs(self, task: str, count: int, seed: int, length: int) -> int:
        """Return a greater length to try, if `length` is too short for evaluation's examples."""
        seeds = (f"{seed}/{index}" for index in range(count))
        return self.ruler.needs(task, length, seeds, self.prompts.count)

    def _require_lengths(self) -> None:
        """Refuse a length that is too short before the training, not in the middle."""

        def needs(task: str, least: int) -> int:
            # A `min_context` between two lengths stands for the greater.
            length = least + max(0, self.context - least) % self.length_step
            return self.needs(task, PROBES, 0, length)

        keys = "data.min_context, and as data.context if that is less"
        require_length(keys, self.lengths[-1], {task: partial(needs, task) for task in self.tasks})
        if self.easy_samples:
            first = {self.tasks[0]: partial(self.needs, self.tasks[0], 1, 0)}
            require_length("data.easy_context", self.easy_context, first)

    def example(self, task: str, length: int, index: int, seed: int = 0) -> Example:
        """Return an example for evaluation. Training has none of its keys or prose."""
        return self.ruler.example(task, length, f"{seed}/{index}", True, self.prompts.count)

    def train_sample(self, seed: int, index: int) -> Sample:
        return self._sample(f"train/{seed}/{index}", index, False)

    def validation_sample(self, index: int) -> Sample:
        return self._sample(f"validation/{index}", index, True)

    def _build_sample(self, seed: str, index: int, held_out: bool) -> Sample:
        task, length = self.tasks[index % len(self.tasks)], random.Random(seed).choice(self.lengths)
        if index < self.easy_samples and not held_out:
            task, length = self.tasks[0], self.easy_context
        example = None
        while example is None:
            try:
                example = self.ruler.example(task, length, seed, held_out, self.prompts.count)
            except TooShortError as error:
                # Rare long keys should not end a run whose lengths suit the others.
                length = error.shortest
        tokens: list[int] = []
        targets: list[int] = []
        for question in example.questions[: self.questions]:
            if self.in_context and not tokens:
                prompt = self.prompts.in_context(example.context, question)
            else:
                prompt = self.prompts.question(question.text, question.prefix)
            answer = self.prompts.answer(question)
            tokens += prompt + answer
            targets += [IGNORED] * len(prompt) + answer
        context = None if self.in_context else np.array(self.prompts.plain(example.context))
        return Sample(np.array(tokens[:-1]), np.array(targets[1:]), context)
