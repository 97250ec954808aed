"""A task: text examples and a metric, for evaluation and for training."""

import random
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple, Self, TypeVar, cast

import torch

from common.base.device import require_memory
from common.config.evaluation import Evaluation
from common.config.section import Section
from common.config.values import Values
from common.data.held_out import HeldOut
from common.data.rules import RULES, DataRules
from common.errors import UserError
from common.tasks.example import Example
from common.tasks.prompts import Prompts

TOKENIZING_BYTES = 200  # per token, at the least
CANDIDATES = 64  # the contexts among which the control `swapped` looks for another

T = TypeVar("T")
Settings = TypeVar("Settings", bound=Section)


@dataclass(kw_only=True)
class Request:
    """What a command asks of a task: the `eval` keys, the `data` keys, and its model's defaults.

    Args:
        questions: the counts of `eval=serving`.
        context: the length that the model was trained at.
        preferred: the tasks to run where none are chosen, if the class offers any of them.
        whole_documents: cut no document unless a length is given.
        rules: by which the run's files were read and split.
        for_training: whether a run trains and validates on the task, rather than scores it.
        shared: what `read_once` keeps for the tasks of one command.
    """

    tasks: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    samples: int | None = None
    batch_size: int | None = None
    seed: int = Evaluation.model_fields["seed"].default
    controls: bool = Evaluation.model_fields["controls"].default
    data_dir: str | None = None
    stand_ins: str = Evaluation.model_fields["stand_ins"].default
    shots: int | None = None
    questions: list[int] = field(default_factory=list)
    questions_per_document: int = 1

    data: Values = field(default_factory=dict)
    context: int = 4096
    preferred: tuple[str, ...] = ()
    whole_documents: bool = False
    rules: DataRules = RULES
    for_training: bool = False
    questions_per_example: int = 1
    shared: dict[Hashable, object] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        for length in self.lengths:
            what, fix = f"An example of {length:,} tokens", "Give shorter eval.lengths."
            require_memory(TOKENIZING_BYTES * length, torch.device("cpu"), what, fix)

    def settings(self, section: type[Settings]) -> Settings:
        """Return those of the `data` keys that `section` declares. Null takes the default."""
        given = {key: self.data.get(key) for key in section.model_fields}
        return section.parse({k: v for k, v in given.items() if v is not None}, "data.")

    def read_once(self, read: Callable[[Settings, DataRules], T], settings: Settings) -> T:
        """Return `read(settings, rules)`, which all the tasks of one command share."""
        key = read, settings.model_dump_json(), self.rules
        if key not in self.shared:
            self.shared[key] = read(settings, self.rules)
        return cast(T, self.shared[key])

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


class Task:
    """Text examples by split and index, and a metric. It knows a tokenizer, but no model.

    A subclass defines `example` and usually `score`.

    Attributes:
        names: the tasks that the class offers.
        default_names: those that run where none are chosen. None: all.
        trains: whether it has the splits `train` and `validation`, and so can be a `data._target_`.
        answers_are_spans: whether an answer stands in its context as a whole, not word by word.
        max_new_tokens: the answer's token budget.
        count: how many test examples to score.
        skipped: how many rows of the test data cannot be used.
        settings: whatever else the scores depend on.
        typical_length: the tokens of an example that has no length set, to size a batch by.
        data_keys: the keys of `Request.data` that it reads, so that others are refused. None: any.
    """

    names: tuple[str, ...]
    default_names: tuple[str, ...] | None = None
    trains = False
    answers_are_spans = False
    max_new_tokens: int
    count: int
    skipped = 0
    settings: Values
    typical_length = 4096
    data_keys: tuple[str, ...] | None = None

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        self.name, self.prompts = name, prompts
        self.test_split = Split("test", request.seed)

    @classmethod
    def open(cls, name: str, prompts: Prompts, request: Request) -> Self:
        """Construct the task, and check that it has what every task needs."""
        task = cls(name, prompts, request)
        if not hasattr(task, "max_new_tokens"):
            fix = "Give its class the attribute `max_new_tokens`, the answer's token budget."
            raise UserError(f"The task {name} sets no max_new_tokens.", fix)
        return task

    def example(self, split: Split, index: int, length: int | None) -> Example:
        """Return one example, as a pure function of the arguments.

        In the training split, `index` grows without end.
        """
        raise UserError(f"The task {self.name} has no examples.", "Give it a method `example`.")

    def score(self, example: Example, prediction: str) -> dict[str, float]:
        """Return each metric of one answer. The default is RULER's `match`, and `strict`."""
        return example.score(prediction)

    def further_scores(self, sample: Values) -> dict[str, float]:
        """Return the metrics that follow from a stored sample, and that only some may have."""
        return {}

    def swap_candidates(self, index: int, length: int | None) -> Iterable[int]:
        """Return the test examples whose context `swapped` may use, the best first.

        A neighbour's context has been written anyway.
        """
        return (other for other in (index ^ 1, *range(CANDIDATES)) if other < self.count)

    def sort_key(self, index: int) -> tuple[int, str]:
        """Return a key by which test examples that are cheaper to answer together are adjacent."""
        return 0, ""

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


def require_read(kind: object, keys: Iterable[str]) -> None:
    """Refuse `data` keys that an evaluation or a task is known not to read."""
    known = getattr(kind, "data_keys", None)
    if known is not None and (unread := sorted(set(keys) - set(known))):
        fix = f"It reads {', '.join(known)}." if known else "Leave it out."
        raise UserError(f"This task does not read data.{unread[0]}.", fix)


@lru_cache(8)
def shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
