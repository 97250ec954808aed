"""One config key: its declaration, its validation and its error message."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from common.config.fields import FREE, Advice, Limit, Needed
from common.config.wording import advice_for, describe
from common.errors import UserError

if TYPE_CHECKING:
    from common.config.section import Section

T = TypeVar("T")
EXACT = ConfigDict(strict=True, allow_inf_nan=False)


def declared_name(key: str) -> str:
    """Return the name under which a key is declared: a mixture's part has the keys of `data`."""
    return re.sub(r"^data(\.sources\.[^.]+)+\.", "data.", key)


@dataclass(frozen=True)
class Key:
    """A config key with its field.

    Args:
        kind: the subclass of its section that declares it, or None if all of them do.
    """

    name: str
    field: FieldInfo
    kind: "type[Section] | None" = None
    in_free_section: bool = False

    @property
    def section(self) -> "type[Section] | None":
        held: Any = self.field.annotation
        return held if isinstance(held, type) and hasattr(held, "own_keys") else None

    @cached_property
    def marks(self) -> list[object]:
        """Everything in the field's annotation, at any depth."""
        found = [self.field.annotation, *self.field.metadata]
        for part in found:
            found += get_args(part)
        return found

    def mark(self, kind: type[T]) -> T | None:
        return next((mark for mark in self.marks if isinstance(mark, kind)), None)

    @property
    def limit(self) -> int | None:
        return limit.most if (limit := self.mark(Limit)) else None

    @property
    def has_default(self) -> bool:
        return bool(self.section or self.mark(Needed)) or not self.field.is_required()

    def default(self) -> object:
        """Return the default as YAML would hold it. It is null for a key that the user must set."""
        if self.field.is_required():
            return {} if self.section else None
        default = self.field.get_default(call_default_factory=True)
        return default.to_dict() if self.section else default

    @property
    def is_free(self) -> bool:
        return self.in_free_section or FREE in self.marks

    @property
    def may_be_null(self) -> bool:
        return type(None) in self.marks

    @property
    def is_list(self) -> bool:
        return any(get_origin(mark) is list for mark in self.marks)

    @property
    def meaning(self) -> str:
        return " ".join((self.field.description or "").split())

    @property
    def type_in_words(self) -> str:
        return describe(self._adapter.json_schema())

    def check(self, value: object, prefix: str) -> object:
        """Return `value` as the field holds it."""
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            raise self.refusal(prefix, error.errors()) from None

    def refusal(self, prefix: str, faults: list[ErrorDetails]) -> UserError:
        """Return the error for an invalid value. For a list, it names the invalid item."""
        if isinstance(own := faults[0].get("ctx", {}).get("error"), UserError):
            return own
        name, value = prefix + self.name, max(faults, key=lambda f: len(f["loc"]))["input"]
        if value is None and (needed := self.mark(Needed)):
            return UserError(f"No {name} is given.", f"Add {name}=<{needed.what}>.")
        if advice := self.mark(Advice):
            fix = advice.fix
        elif self.section:
            fix = f"Give its keys, as {name}.<key>=<value>."
        else:
            fix = advice_for(self._adapter.json_schema())
        return UserError(f"{name}={value} is not valid.", fix)

    @cached_property
    def _adapter(self) -> TypeAdapter[object]:
        held: Any = Annotated[self.field.annotation, *self.field.metadata, None]
        return TypeAdapter(held, config=None if self.section else EXACT)
