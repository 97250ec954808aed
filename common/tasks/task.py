"""What an evaluation asks for, and the tasks that a model answers by continuing a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from common.device import require_memory
from common.errors import UserError, require_number, require_switch
from common.tasks.prompts import Prompts

TOKENIZING_BYTES = 200  # per token, at the least


@dataclass
class Request:
    """The `eval` keys, which configs/proteus_eval.yaml explains, and the `data` keys."""

    tasks: Any = None
    lengths: Any = None
    samples: int | None = None
    batch_size: int | None = None
    seed: int = 0
    controls: bool = False
    data_dir: str | None = None
    stand_ins: str = "never"
    data: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tasks, self.lengths = as_list(self.tasks), as_list(self.lengths)
        counts = [("samples", self.samples), ("batch_size", self.batch_size)]
        for key, value in [c for c in counts if c[1] is not None]:
            require_number(f"eval.{key}", value, whole=True, at_least=1)
        for length in self.lengths:
            require_number("eval.lengths", length, whole=True, at_least=1)
            what, fix = f"An example of {length:,} tokens", "Give shorter eval.lengths."
            require_memory(TOKENIZING_BYTES * length, torch.device("cpu"), what, fix)
        require_number("eval.seed", self.seed, whole=True, at_least=0)
        require_switch("eval.controls", self.controls)

    def chosen(self, known: Iterable[str], default: Iterable[str] | None = None) -> list[str]:
        """Return the tasks asked for, unless one is not `known`."""
        known = list(known)
        for task in self.tasks:
            if task not in known:
                raise UserError(f"There is no task named {task}.", f"Use {', '.join(known)}.")
        return self.tasks or list(default or known)

    def count(self, rows: int) -> int:
        return min(rows, self.samples or rows)

    def batch(self, length: int) -> int:
        """Return how many examples of `length` tokens to run at once."""
        return self.batch_size or max(1, min(32, 2**15 // length))


class Item(NamedTuple):
    prompt: list[int]
    score: Callable[[str], dict[str, float]]  # of the new text alone
    facts: dict[str, Any]  # saved with the prediction
    context: str = ""  # what the `echo` control copies


class Task(ABC):
    """Examples and a metric. Example `index` depends on nothing but the request and its length.

    Attributes:
        names: the tasks that the class offers.
        default_names: those that run where `eval.tasks` is not given. None: all.
        room: the most new tokens.
        count: how many examples to score.
        settings: whatever else the scores depend on.
        corrections: names of fixes to its prompts, before which samples must not be reused.
    """

    names: tuple[str, ...]
    default_names: tuple[str, ...] | None = None
    room: int
    count: int
    settings: dict[str, Any]
    corrections: tuple[str, ...] = ()

    def __init__(self, name: str, prompts: Prompts, request: Request) -> None:
        self.name, self.prompts = name, prompts

    def default_length(self, context: int) -> int | None:
        """Return the length to use for a model that was trained at `context`."""
        return context

    def needs(self, length: int) -> int:
        """Return a greater length to try, if `length` is too short for an example."""
        return 0

    @abstractmethod
    def item(self, index: int, length: int | None) -> Item:
        """Return one example."""


def as_list(value: Any) -> list[Any]:
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [item for index, item in enumerate(items) if item not in items[:index]]
