"""The keys of `proteus generate` and `proteus reproduce`."""

from typing import Annotated

from pydantic import Field

from common.config import verbs
from common.config.command import CommandConfig
from common.config.fields import (
    Count,
    Device,
    Limit,
    Location,
    Name,
    Needed,
    NonNegative,
    Seed,
    Several,
    Some,
    Whole,
)
from common.config.verbs import FreeText
from proteus.schema.model import Stretch


class GenerateConfig(CommandConfig):
    run: Annotated[Location, Needed("the out= of a `proteus train`")]
    """A finished run, or an export."""
    prompt: FreeText
    """The text to continue."""
    max_new_tokens: Annotated[Count, Limit(2**20)]
    """The most tokens to generate."""
    do_sample: bool | None
    """Null samples if `temperature`, `top_k` or `top_p` is given, and is otherwise greedy."""
    temperature: NonNegative | None
    """The sampling temperature. 0 is greedy."""
    top_k: Whole | None
    """Sample from this many of the likeliest tokens. 0 takes all."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None
    """Sample from the likeliest tokens that have this much probability together."""
    num_beams: Annotated[Count, Limit(2**10)]
    """The number of beams."""
    seed: Seed
    """The seed of the sampling."""
    device: Device
    """A torch device. `auto` is `cuda` if there is a GPU, and otherwise `cpu`."""
    schedule: Stretch


class Scale(verbs.Scale):
    sizes: Some[Name]
    """The model sizes to train. Table 1 uses every size; the other targets use the first."""
    needles: Several[Name]
    """Further overrides for the needle tasks."""
    needle_lengths: Some[Count]
    """The lengths of the needle tasks, in tokens."""
    recall_lengths: Some[Count]
    """The lengths of the recall tasks, in tokens."""
    longbench_length: Count | None
    """LongBench's length, in tokens. Null is the training context minus the new tokens."""
    position_length: Count
    """The length of the documents whose loss is plotted by position."""
    study_model: Name
    """The studies' recurrent model."""
    study_seeds: Some[Whole]
    """The studies' seeds."""
    horizons: Some[Count]
    """The horizons to stretch a schedule to, at most `proteus.position_length`."""
    interference: Several[Name]
    """Overrides for the runs on `data=interference`."""
    interference_hidden_ratio: Count
    """Titans' `model.hidden_ratio` in those runs."""


class ReproduceConfig(verbs.ReproduceConfig):
    proteus: Scale
