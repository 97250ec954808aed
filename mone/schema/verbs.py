"""The keys of `mone write`, `mone ask`, `mone inspect` and `mone reproduce`."""

from typing import Annotated

from pydantic import Field, field_validator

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
    """A finished run, an export or a checkpoint."""
    device: Device
    """A torch device. `auto` is `cuda` if there is a GPU, and otherwise `cpu`."""


class WriteConfig(ReaderConfig):
    context: Annotated[Location, Needed("a text file")]
    """The text file to write."""
    out: Annotated[Location, Needed("a memory file to make")]
    """The memory file to make, or to replace."""
    memory_file: Location | None
    """An earlier memory to write on."""


class InspectConfig(ReaderConfig):
    context: Annotated[Location, Needed("a text file")]
    """The text file to write, of at most 2,097,152 characters."""
    out: Annotated[Location, Needed("an HTML file to make")]
    """The page to make, or to replace."""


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
    table1_recipe: Several[Name] = Field(default_factory=list)
    """Overrides that give Table 1 a model of its own for the needles, and another for FWE. They are
    dropped if the command gives a `backbone` key."""
    table1_lengths: Several[Count] = Field(default_factory=list)
    """The lengths for those models."""
    table1_baselines_up_to: Count | None = None
    """The longest of those lengths at which `icl` and `rag` are scored too. Null is all."""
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
