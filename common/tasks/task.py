"""A task: text examples and a metric, for evaluation and for training."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch

from common.base.device import require_memory
from common.config.evaluation import Evaluation
from common.data.held_out import HeldOut
from common.data.shards import DATA_VERSION
from common.errors import UserError
from common.tasks.example import Example
from common.tasks.prompts import Prompts

TOKENIZING_BYTES = 200  # per token, at the least


@dataclass
class Request:
    """The `eval` keys, the `data` keys, and the defaults that a command takes from its model.

    Args:
        context: the length that the model was trained at.
        preferred: the tasks to run where none are chosen, if the class offers any of them.
        whole_documents: cut no document unless a length is given.
        data_version: the rules by which the run's files were read and split.
        for_training: whether a run trains and validates on the task, rather than scores it.
        shared: where the tasks of one command keep what each would otherwise read again.
    """

    tasks: Any = None
    lengths: Any = None
    samples: int | None = None
    batch_size: int | None = None
    seed: int = 0
    controls: bool = False
    data_dir: str | None = None
    stand_ins: str = "never"
    data: dict[str, Any] = field(default_factory=dict)
    questions: Any = None
    shots: int | None = None
    context: int = 4096
    preferred: tuple[str, ...] = ()
    whole_documents: bool = False
    data_version: int = DATA_VERSION
    for_training: bool = False
    shared: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.tasks, self.lengths = as_list(self.tasks), as_list(self.lengths)
        Evaluation.check_values("eval.", lengths=self.lengths, samples=self.samples)
        Evaluation.check_values(
            "eval.", batch_size=self.batch_size, seed=self.seed, controls=self.controls
        )
        for length in self.lengths:
            what, fix = f"An example of {length:,} tokens", "Give shorter eval.lengths."
            require_memory(TOKENIZING_BYTES * length, torch.device("cpu"), what, fix)

    def chosen(self, known: Iterable[str], default: Iterable[str] | None = None) -> list[str]:
        """Return the tasks asked for, unless one is not `known`."""
        known = list(known)
        for task in self.tasks:
            if task not in known:
                raise UserError(f"There is no task named {task}.", f"Use {', '.join(known)}.")
        preferred = [task for task in self.preferred if task in known]
        return self.tasks or preferred or list(default or known)

    def count(self, rows: int) -> int:
        return min(rows, self.samples or rows)

    def batch(self, length: int) -> int:
        """Return how many examples of `length` tokens to run at once."""
        return self.batch_size or max(1, min(32, 2**15 // length))


class Split(NamedTuple):
    """A stream of examples. Its text, such as `train/0`, is a seed that no other split has."""

    name: Literal["train", "validation", "test"]
    seed: int = 0

    def __str__(self) -> str:
        seeds = {"train": f"train/{self.seed}", "validation": "validation", "test": f"{self.seed}"}
        return seeds[self.name]


class Item(NamedTuple):
    """An example that is already tokenized, with its own metric. See `common.tasks.items`."""

    prompt: list[int]
    score: Callable[[str], dict[str, float]]  # of the new text alone
    facts: dict[str, Any]  # saved with the prediction
    context: str = ""  # what the `echo` control copies, and a memory is given


class Task:
    """Text examples by split and index, and a metric. It knows a tokenizer, but no model.

    A subclass defines `example` and usually `score`.

    Attributes:
        names: the tasks that the class offers.
        default_names: those that run where none are chosen. None: all.
        trains: whether it has the splits `train` and `validation`, and so can be a `data._target_`.
        answers_are_spans: whether an answer stands in its context as a whole, not word by word.
        room: the answer's token budget (`max_new_tokens`).
        count: how many test examples to score.
        skipped: how many rows of the test data cannot be used.
        settings: whatever else the scores depend on.
        corrections: names of fixes to its prompts, before which samples must not be reused.
        typical_length: the tokens of an example that has no length set, to size a batch by.
        data_keys: the keys of `Request.data` that it reads, so that others are refused. None: any.
    """

    names: tuple[str, ...]
    default_names: tuple[str, ...] | None = None
    trains = False
    answers_are_spans = False
    room: int
    count: int
    skipped = 0
    settings: dict[str, Any]
    corrections: tuple[str, ...] = ()
    typical_length = 4096
    data_keys: tuple[str, ...] | None = None

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        self.name, self.prompts = name, prompts
        self.test_split = Split("test", request.seed)

    def example(self, split: Split, index: int, length: int | None) -> Example:
        """Return one example, as a pure function of the arguments.

        In the training split, `index` grows without end.
        """
        raise UserError(f"The task {self.name} has no examples.", "Give it a method `example`.")

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        """Return each metric of one answer. The default is RULER's `match`, and `strict`."""
        return example.score(prediction)

    def default_length(self, context: int) -> int | None:
        """Return the length to use for a model that was trained at `context`."""
        return context

    def training_digest(self) -> str | None:
        """Return a hash of the training rows, if a few examples would not show a change in them."""
        return None

    def held_out_texts(self) -> Iterable[str]:
        """Return the text of the other splits, which no part of a mixture may then train on."""
        return ()

    def keep_out(self, held: HeldOut) -> None:
        """Drop from the training split the text that another part of a mixture holds out."""

    def needs(self, length: int) -> int:
        """Return a greater length to try, if `length` is too short for an example."""
        return 0

    def item(self, index: int, length: int | None) -> Item:
        """Return a test example as tokens. A subclass may define this in place of `example`."""
        example = self.example(self.test_split, index, length)
        score = partial(self.score, example)
        return Item(self.prompts.of(example), score, example.facts(), example.body)


def require_read(kind: object, keys: Iterable[str]) -> None:
    """Refuse `data` keys that an evaluation or a task is known not to read."""
    known = getattr(kind, "data_keys", None)
    if known is not None and (unread := sorted(set(keys) - set(known))):
        fix = f"It reads {', '.join(known)}." if known else "Leave it out."
        raise UserError(f"This task does not read data.{unread[0]}.", fix)


@lru_cache(8)
def shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def as_list(value: Any) -> list[Any]:
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [item for index, item in enumerate(items) if item not in items[:index]]
