"""`Section`: a group of keys with their types, and how wrong values are reported."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from common.config.fields import Mark
from common.config.key import EXACT, Key, declared_name
from common.config.values import Values, dotted, lacks_key
from common.errors import UserError


class Section(BaseModel):
    """A group of typed keys. A field's annotation gives its type, and its docstring its help text.

    A field's default is the key's default. The YAML files hold only what differs from it.

    The keys of some sections depend on one of them, the `chosen_by` key. Each such kind is a
    subclass that names its values of that key: `class Wandb(Logger, when="wandb")`.
    """

    model_config = ConfigDict(
        **EXACT,
        frozen=True,
        extra="allow",
        use_attribute_docstrings=True,
        defer_build=True,
        polymorphic_serialization=True,  # a section dumps the keys of its kind too
    )

    chosen_by: ClassVar[str | None] = None
    chosen_for: ClassVar[tuple[str, ...]] = ()
    # Whether undeclared keys are allowed, and passed to the user's own class. Built-in kinds
    # declare all their keys.
    is_open: ClassVar[bool] = False

    def __init_subclass__(cls, when: str | tuple[str, ...] = (), **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.chosen_for = (when,) if isinstance(when, str) else when
        if when:
            cls.is_open = False

    @classmethod
    def parse(cls, values: Values, prefix: str = "") -> Self:
        """Fill in the defaults and validate. A `UserError` names the first key that is wrong.

        Args:
            prefix: what comes before these keys in a whole config, such as `data.`.
        """
        values = cls.with_defaults(values)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise cls._explain(error.errors(), values, prefix) from None

    @classmethod
    def with_defaults(cls, values: Values) -> Values:
        """Return `values` in the fields' order, with the default of each key that it lacks."""
        complete = {}
        for key in cls.kind_for(values).own_keys():
            if key.name in values or key.has_default:
                value = values.get(key.name, key.default())
                if key.section and isinstance(value, dict):
                    value = key.section.with_defaults(value)
                complete[key.name] = value
        return complete | {name: value for name, value in values.items() if name not in complete}

    @classmethod
    def check_values(cls, prefix: str, **values: object) -> None:
        """Validate constructor arguments against the fields of the same names."""
        for name, value in values.items():
            cls._by_attribute()[name].check(value, prefix)

    @classmethod
    def check_limits(cls, values: Values) -> None:
        """Refuse any size that is above its `Limit`."""
        limits = {key.name: key.limit for key in cls.all_keys() if key.limit}
        for name, value in dotted(values).items():
            limit = limits.get(declared_name(name))
            for size in value if isinstance(value, list) else [value]:
                if limit and isinstance(size, int | float) and size > limit:
                    raise UserError(f"{name}={size} is too large.", f"Give at most {limit:,}.")

    def to_dict(self) -> Values:
        """Return every key with its plain value, to store or to hash."""
        return self.model_dump(by_alias=True)

    def arguments(self) -> Values:
        """Return the keys but `_target_`, for the class or function that it names."""
        return {key: value for key, value in self.to_dict().items() if key != "_target_"}

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with other values for some keys."""
        return self.parse(self.to_dict() | changes)

    @classmethod
    def kinds(cls) -> list[type[Self]]:
        below = [kind for child in cls.__subclasses__() for kind in (child, *child.kinds())]
        return [kind for kind in dict.fromkeys(below) if kind.chosen_for]

    @classmethod
    def kind_for(cls, values: Mapping[str, object]) -> type[Self]:
        return cls.kind_named(values.get(cls.chosen_by or ""))

    @classmethod
    def kind_named(cls, choice: object) -> type[Self]:
        return next((kind for kind in cls.kinds() if choice in kind.chosen_for), cls)

    @classmethod
    @cache
    def _by_attribute(cls) -> dict[str, Key]:
        return {name: Key(field.alias or name, field) for name, field in cls.model_fields.items()}

    @classmethod
    def own_keys(cls) -> list[Key]:
        return list(cls._by_attribute().values())

    @classmethod
    def all_keys(cls) -> Iterator[Key]:
        """Yield the keys of every kind and of the sections within, by their dotted names."""
        shared = {key.name for key in cls.own_keys()}
        for kind in (cls, *cls.kinds()):
            for key in kind.own_keys():
                if kind is cls or key.name not in shared:
                    yield Key(key.name, key.field, None if kind is cls else kind)
                    for inner in key.section.all_keys() if key.section else ():
                        name = f"{key.name}.{inner.name}"
                        yield Key(name, inner.field, inner.kind, key.is_free or inner.is_free)

    @classmethod
    def marked(cls, mark: Mark) -> dict[str, Key]:
        return {key.name: key for key in cls.all_keys() if mark in key.marks}

    @classmethod
    def known_keys(cls, values: Values) -> Iterator[str]:
        """Yield the keys of the kinds that `values` chooses."""
        for key in cls.kind_for(values).own_keys():
            yield key.name
            if key.section and isinstance(inner := values.get(key.name, {}), dict):
                yield from (f"{key.name}.{name}" for name in key.section.known_keys(inner))

    @classmethod
    def unknown_keys(cls, values: Values) -> list[str]:
        """Return the keys of `values` that nothing would read."""
        kind = cls.kind_for(values)
        known, unknown = {key.name: key for key in kind.own_keys()}, []
        for name, value in values.items():
            if name not in known:
                unknown += [] if kind.is_open else list(dotted({name: value}))
            elif (section := known[name].section) and isinstance(value, dict):
                unknown += [f"{name}.{inner}" for inner in section.unknown_keys(value)]
        return unknown

    @classmethod
    def missing_keys(cls, values: Values) -> list[str]:
        missing = []
        for key in cls.kind_for(values).own_keys():
            if not key.field.is_required():
                continue
            if key.section and isinstance(inner := values.get(key.name, {}), dict):
                missing += [f"{key.name}.{name}" for name in key.section.missing_keys(inner)]
            elif key.name not in values:
                missing.append(key.name)
        return sorted(missing)

    @model_validator(mode="wrap")
    @classmethod
    def _choose_kind(cls, values: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(values, dict) and (kind := cls.kind_for(values)) is not cls:
            return kind.model_validate(values)
        return validate(values)

    @classmethod
    def _explain(cls, faults: list[ErrorDetails], values: Values, prefix: str) -> UserError:
        """Follow the first fault down to its key."""
        if isinstance(own := faults[0].get("ctx", {}).get("error"), UserError):
            return own
        name = faults[0]["loc"][0]
        key = next((key for key in cls.kind_for(values).own_keys() if key.name == name), None)
        if key is None:
            return UserError(f"{prefix}{name} cannot be a key.", "Give it a name that is a word.")
        if name not in values:
            return lacks_key("The config", f"{prefix}{name}")
        faults = [fault for fault in faults if fault["loc"][0] == name]
        if key.section and isinstance(values[key.name], dict):
            for fault in faults:
                fault["loc"] = fault["loc"][1:]
            return key.section._explain(faults, values[key.name], f"{prefix}{name}.")
        return key.refusal(prefix, faults)
