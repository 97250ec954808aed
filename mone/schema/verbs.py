"""The keys of `mone write`, `mone ask` and `mone reproduce`."""

from typing import Annotated

from pydantic import field_validator

from common.config import verbs
from common.config.command import CommandConfig
from common.config.fields import (
    Count,
    Device,
    Limit,
    Location,
    Name,
    Needed,
    Several,
    Some,
    Text,
    Whole,
)
from common.config.verbs import FreeText
from common.errors import require_text


class ReaderConfig(CommandConfig):
    run: Annotated[Location, Needed("the out= of a `mone train`")]
    """A finished run, or an export."""
    device: Device
    """A torch device. `auto` is `cuda` if there is a GPU, and otherwise `cpu`."""


class WriteConfig(ReaderConfig):
    context: Annotated[Location, Needed("a text file")]
    """The text file to write."""
    out: Annotated[Location, Needed("a memory file to make")]
    """The memory file to make, or to replace."""
    memory_file: Location | None
    """An earlier memory to write on."""


class AskConfig(ReaderConfig):
    memory_file: Annotated[Location, Needed("a file from `mone write`")]
    """The memory to answer from."""
    question: FreeText
    """The question."""
    prefix: Text
    """The start of the answer, which the model continues."""
    max_new_tokens: Annotated[Count, Limit(2**20)]
    """The most tokens to generate."""

    @field_validator("prefix")
    @classmethod
    def _is_text(cls, prefix: str) -> str:
        return prefix and require_text("prefix", prefix)


class Scale(verbs.Scale):
    rag: Several[Name]
    """Further overrides for `method=rag`."""
    lengths: Some[Count]
    """The lengths to evaluate at, in tokens."""
    layers: Some[Count]
    """Figure 4's numbers of layers with a memory. The first is the main model's."""
    segments: Some[Count]
    """Figure 4's segment lengths. The first is the main model's."""
    study_seeds: Some[Whole]
    """The studies' seeds."""
    study_recipe: Several[Name]
    """Overrides for the studies' `mone train` jobs."""
    facts: Some[Count]
    """The numbers of facts in the `capacity` study, each a power of two up to 256."""
    facts_length: Count
    """The length of the context that holds those facts, in tokens."""
    switches: Several[Name]
    """The variants of the `fairness` study, each as its overrides."""
    blocks: Some[Count]
    """The numbers of blocks in the `proteus` study."""
    serving_lengths: Some[Count]
    """The lengths of the `serving` study, in tokens."""
    serving_repeats: Count
    """The number of measurements in the `serving` study."""


class ReproduceConfig(verbs.ReproduceConfig):
    mone: Scale
