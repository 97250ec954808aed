"""The keys of a mixture of sources."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from common.config.data.base import Data
from common.config.data.corpora import Corpus
from common.config.fields import (
    FREE,
    Location,
    NonNegative,
)
from common.config.values import Values
from common.errors import UserError
from common.runs import upgrade

CORPUS_KEYS = ("validation_share", "reset_documents", "cache_dir")  # a part takes the mixture's


def _listed(paths: object) -> object:
    """Unlike `Several`, this keeps a path that is given twice, since each has its weight."""
    return [] if paths is None else paths if isinstance(paths, list) else [paths]


class Mix(Corpus, when="mix"):
    titles = ("A mixture",)
    is_text = None

    paths: Annotated[list[Location], BeforeValidator(_listed)] = Field(default=[])
    """The corpora of a [mixture](data.md#mixtures), each a file, folder or glob."""
    sources: dict[str, Values] | None = None
    """Additional parts of the mixture, by name. Add one with
    `+data@data.sources.<name>=<option>`."""
    weights: list[NonNegative] | None = None
    """Each part's relative number of sequences: first one weight per path, then one per source.
    Null weights the parts equally."""
    in_context: Annotated[bool | None, FREE] = None
    """Whether the tasks' prompts include the context before the question. `mone train` sets this
    for you."""

    @classmethod
    def with_defaults(cls, values: Values) -> Values:
        """Also complete the parts, but for the keys that they take from the mixture."""
        complete = super().with_defaults(values)
        if isinstance(parts := complete["sources"], dict):
            complete["sources"] = {name: _part_with_defaults(keys) for name, keys in parts.items()}
        return complete

    def part(self, keys: Values, prefix: str = "data.") -> Data:
        """Return a part's section. It takes the mixture's sizes, and a corpus its other keys."""
        is_corpus = issubclass(Data.kind_named(keys["_target_"]), Corpus)
        shared = set((Corpus if is_corpus else Data).model_fields)
        return Data.parse(self.model_dump(by_alias=True, include=shared) | keys, prefix)

    @field_validator("sources", mode="before")
    @classmethod
    def _holds_named_parts(cls, sources: object) -> object:
        fix = "Add a part as +data@data.sources.<name>=<option>, with a plain word as its name."
        for name, keys in sources.items() if isinstance(sources, dict) else ():
            is_word = isinstance(name, str) and re.fullmatch(r"[\w-]+", name)
            if not (is_word and isinstance(keys, dict) and "_target_" in keys):
                raise UserError(f"data.sources.{name} is not a part of a mixture.", fix)
        return sources

    @model_validator(mode="after")
    def _has_valid_parts(self) -> Self:
        if self.validation_path is not None:
            raise UserError(
                "A mixture validates on each of its parts, and takes no data.validation_path.",
                "Give it to one part, as data.sources.<name>.validation_path=.",
            )
        if self.reset_documents and self.in_context is not None:
            raise UserError(
                "data.reset_documents needs a corpus, and this mixture has only tasks.",
                "Leave it out.",
            )
        for name, keys in (self.sources or {}).items():
            part = self.part(keys, prefix := f"data.sources.{name}.")
            if "reset_documents" in keys:
                raise UserError(
                    f"{prefix}reset_documents cannot be set for one part.",
                    "Give data.reset_documents, which holds for every corpus of the mixture.",
                )
            if part.model_extra and not part.is_open:
                key = prefix + min(part.model_extra)
                now = upgrade.dotted_key(key)
                fix = "--help lists the keys." if now == key else f"It is now {now}."
                raise UserError(f"There is no key {key}.", fix)
        return self


def _part_with_defaults(keys: object) -> object:
    if not isinstance(keys, dict):
        return keys
    is_corpus = issubclass(Data.kind_for(keys), Corpus)
    shared = ("in_context", *(CORPUS_KEYS if is_corpus else ()))
    return {k: v for k, v in Data.with_defaults(keys).items() if k in keys or k not in shared}
