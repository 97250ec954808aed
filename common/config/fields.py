"""The types that fields are declared with, and the marks that they can carry."""

from dataclasses import dataclass
from enum import Enum, auto
from os import PathLike
from typing import Annotated, TypeVar

from pydantic import BeforeValidator, Field

T = TypeVar("T")


class Mark(Enum):
    TEXT = auto()  # taken literally, as Hydra's grammar would reject, sweep or interpolate it
    PATH = auto()  # likewise, and it may not be empty
    IMPORTED = auto()  # may name a module, which a saved file cannot do unless it is trusted
    FREE = auto()  # leaves the training unchanged, so it may differ when a run resumes


FREE = Mark.FREE


@dataclass(frozen=True)
class Limit:
    """The largest size that a command accepts, so that a typo fails at once.

    Saved models are not checked against it.
    """

    most: int


@dataclass(frozen=True)
class Needed:
    """Marks a key that has no default, and says what the user should set it to."""

    what: str


@dataclass(frozen=True)
class Advice:
    """The fix to suggest for an invalid value, instead of describing the field's type."""

    fix: str


def _as_bool(value: object) -> object:
    return bool(value) if value in (0, 1) else value


def _as_text(value: object) -> object:
    """YAML reads a name such as 2024 as a number."""
    return str(value) if isinstance(value, int | float | PathLike) else value


def _as_list(value: object) -> list[object]:
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [item for index, item in enumerate(items) if item not in items[:index]]


def _as_device(value: object) -> str:
    return f"cuda:{value}" if isinstance(value, int) else str(value)


AS_TEXT, AS_LIST = BeforeValidator(_as_text), BeforeValidator(_as_list)

Name = Annotated[str, AS_TEXT]
Text = Annotated[Name, Mark.TEXT]
Location = Annotated[Name, Mark.PATH]
Device = Annotated[str, BeforeValidator(_as_device)]
ImportPath = Annotated[str, Mark.IMPORTED]

Flag = Annotated[bool, BeforeValidator(_as_bool)]  # also takes 0 and 1
Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, le=2**63 - 1)]
Length = Annotated[Count, Limit(2**24)]  # in tokens
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]

# A list that also accepts null (no items) or a single value, and drops duplicates.
Several = Annotated[list[T], AS_LIST]
Some = Annotated[list[T], Field(min_length=1), AS_LIST]
Pair = Annotated[list[T], Field(min_length=2, max_length=2)]
