"""The keys of `proteus generate` and `proteus reproduce`."""

from typing import Annotated, Literal, get_args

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
    Pair,
    Positive,
    Seed,
    Several,
    Some,
    Whole,
)
from common.config.verbs import FreeText
from proteus.schema.model import Stretch

Reading = Literal[
    "keys", "keys-renormalized", "values", "values-renormalized", "heads", "heads-renormalized"
]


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
    needle_recipe: Several[Name] = Field(default_factory=list)
    """Overrides that give Table 2 models of its own, whose data is a mixture with a part named
    `text`. With none, it scores the models of Table 1."""
    needle_lengths: Some[Count]
    """The lengths of the needle tasks, in tokens."""
    recall_lengths: Some[Count]
    """The lengths of the recall tasks, in tokens."""
    longbench_length: Count | None
    """LongBench's length, in tokens. Null is the training context minus the new tokens."""
    position_length: Count
    """The length of the documents whose loss is plotted by position, and of the longer sequences
    of `readings`."""
    study_model: Name
    """The recurrent model of the studies that name none of their own."""
    study_seeds: Some[Whole]
    """The studies' seeds."""
    horizons: Some[Count]
    """The horizons to stretch a schedule to, at most `proteus.position_length`."""
    interference: Several[Name]
    """Overrides for the runs on `data=interference`."""
    interference_hidden_ratio: Count
    """Titans' `model.hidden_ratio` in those runs."""
    study_recipe: Several[Name] = Field(default_factory=list)
    """Overrides for the runs of `readings` and `scaling`."""
    longer_samples: Count | None = None
    """How many of the longer sequences `readings` scores. Null is as many as of the others."""
    tuning_seeds: Some[Whole] = Field([100])
    """The seeds that choose each arm's learning rate. None may be a study seed."""
    rates: Some[Positive] = Field([2.5e-3, 5e-3, 1e-2])
    """The learning rates that each arm of `readings` and `scaling` tries: at least three."""
    further_rates: Annotated[int, Field(ge=0, le=16)] = 2
    """How many more rates an arm may try, while its best is the lowest or the highest."""
    readings_models: Several[Name] = Field(default_factory=list)
    """The models of the study `readings`."""
    readings: Some[Reading] = Field(list(get_args(Reading)))
    """The [readings](models.md#what-a-block-is) that it compares with the base."""
    head_blocks: Annotated[int, Field(ge=2)] = 2
    """The number of blocks where a block is a group of heads. The other readings have 16."""
    study_reading: Reading = "keys"
    """Proteus' reading in `capacity` and `scaling`. `readings` also compares the others with it."""
    capacity_models: Several[Name] = Field(default_factory=list)
    """The models of the study `capacity`."""
    capacity: Several[Name] = Field(default_factory=list)
    """Overrides for its runs, which are on `data=mqar`."""
    capacity_head_dims: Some[Count] = Field([16, 32, 64, 128])
    """Its head widths, which set the size of the state."""
    capacity_rates: Several[Positive] = Field(default_factory=list)
    """Its learning rates. With none, it takes `proteus.rates`."""
    scaling_models: Several[Name] = Field(default_factory=list)
    """The models of the study `scaling`."""
    scaling_expansions: Several[Count] = Field(default_factory=list)
    """The factors by which it widens the memory."""
    scaling_contexts: Several[Pair[Count]] = Field(default_factory=list)
    """Its other training contexts, each with the batch size that keeps the tokens per step."""
    scaling_steps: Several[Count] = Field(default_factory=list)
    """Its other numbers of training steps."""


class ReproduceConfig(verbs.ReproduceConfig):
    proteus: Scale
