"""The keys that every source has."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from common.config.fields import (
    FREE,
    Count,
    ImportPath,
    Length,
    Limit,
    Location,
)
from common.config.section import Section
from common.config.values import Values

Share = Annotated[float, Field(gt=0, le=0.5)]
VALIDATION_SHARE = 0.02


class TokenizerKeys(Section):
    name: Location
    """The tokenizer: `bytes`, `bpe` (trained on the corpus), a Hub id or a folder."""


class Data(Section):
    chosen_by = "_target_"
    is_open = True
    # For model cards: the source's names (the usual one first), and whether its data is text.
    titles: ClassVar[tuple[str, ...]] = ()
    is_text: ClassVar[bool | None] = False

    target: ImportPath = Field(alias="_target_")
    """The source of the samples. `data=` sets it, and it can be [your own](extending.md)."""
    context: Length
    """The sequence length in tokens. If examples vary in length, this is the maximum."""
    batch_size: Annotated[Count, Limit(2**20)]
    """The global batch size, in sequences per optimizer step. It must be a multiple of the total
    number of devices."""
    micro_batch_limit: Annotated[Count | Literal["auto"], FREE] = Field(alias="micro_batch_size")
    """The most sequences that one device processes at once. `auto` picks the largest size that
    [fits in GPU memory](cluster.md#fitting-the-memory), and 1 on a CPU."""
    validation_samples: Annotated[Count, Limit(10**6)]
    """The number of sequences to validate on."""

    @classmethod
    def with_defaults(cls, values: Values) -> Values:
        """Leave it to the kind, as a mixture also completes its parts."""
        kind = cls.kind_for(values)
        return super().with_defaults(values) if kind is cls else kind.with_defaults(values)

    @property
    def micro_batch_size(self) -> int:
        """The micro-batch size without GPU sizing: `auto` counts as 1."""
        return 1 if self.micro_batch_limit == "auto" else self.micro_batch_limit

    def source_keys(self) -> Values:
        """Return `_target_` and its arguments. The other keys size the batches."""
        return self.model_dump(by_alias=True, exclude={"batch_size", "micro_batch_limit"})

    def arguments(self) -> Values:
        return {key: value for key, value in self.source_keys().items() if key != "_target_"}

    @property
    def shortest_context(self) -> int:
        return getattr(self, "min_context", None) or self.context

    @property
    def keeps_context_apart(self) -> bool:
        return getattr(self, "in_context", None) is False

    @property
    def resets_documents(self) -> bool:
        return getattr(self, "reset_documents", None) is True

    def card_name(self) -> str:
        return self.titles[0] if self.titles else f"A custom source, `{self.target}`"


def task_keys(data: Values, target: str | None = None) -> Values:
    """Return the part of a run's `data` keys that names `target`, or else any that lists tasks."""
    parts = [data, *(data.get("sources") or {}).values()]
    named = [part for part in parts if target and part.get("_target_") == target]
    return next(iter(named + [part for part in parts if part.get("tasks")]), {})
