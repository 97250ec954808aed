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
from common.config.verbs import FreeText, Overrides
from proteus.schema.model import Stretch
from proteus.schema.training import Tokenizing

Layout = Literal[
    "keys", "keys-renormalized", "values", "values-renormalized", "heads", "heads-renormalized"
]


class GenerateConfig(CommandConfig):
    run: Annotated[Location, Needed("the out= of a `proteus train`")]
    """A finished run, an export or a checkpoint."""
    prompt: Annotated[FreeText, Needed("the text to continue")]
    """The text to continue."""
    max_new_tokens: Annotated[Count, Limit(2**20)] = 100
    """The maximum number of tokens to generate."""
    do_sample: bool | None = None
    """Sample instead of decoding greedily. Null samples only if `temperature`, `top_k` or `top_p`
    is set."""
    temperature: NonNegative | None = None
    """The sampling temperature. 0 decodes greedily."""
    top_k: Whole | None = None
    """Sample only from this many of the most likely tokens. 0 disables the limit."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample only from the most likely tokens whose probabilities add up to this value."""
    num_beams: Annotated[Count, Limit(2**10)] = 1
    """The number of beams for beam search. 1 disables it."""
    seed: Seed = 0
    """The random seed for sampling."""
    device: Device = "auto"
    """A torch device. `auto` is `cuda` if there is a GPU, and otherwise `cpu`."""
    schedule: Stretch


class Scale(verbs.Scale):
    sizes: Some[Name] = Field(["760m", "1.3b"])
    """The model sizes to train. Table 1 uses every size; the other targets use the first."""
    needles: Overrides
    """Additional overrides for evaluating the needle tasks."""
    needle_recipe: Overrides
    """Overrides that train dedicated models for Table 2. Their data must be a mixture with a part
    named `text`. If empty, Table 2 scores the models of Table 1."""
    needle_lengths: Some[Count] = Field([4096, 8192, 16384])
    """The lengths of the needle tasks, in tokens."""
    recall_lengths: Some[Count] = Field([512, 1024, 2048, 4096, 8192, 16384])
    """The lengths of the recall tasks, in tokens."""
    longbench_length: Count | None = None
    """LongBench's maximum prompt length, in tokens. Null uses the training context minus the
    answer's token budget."""
    figure3_blocks: Some[Count] = Field([1, 2, 4, 8, 16, 32])
    """The numbers of blocks in Figure 3."""
    position_length: Count = 32768
    """The document length, in tokens, for the plots of loss by position. It is also the length of
    the longer sequences in the `layouts` study."""
    study_model: Name = "titans"
    """The recurrent model for the studies that have no model list of their own."""
    study_seeds: Some[Whole] = Field([0, 1, 2, 3, 4])
    """The training seeds for the studies."""
    horizons: Some[Count] = Field([16384, 32768])
    """The horizons that the `schedules` study stretches to. Each must be at most
    `proteus.position_length`."""
    interference: Overrides
    """Overrides for the runs on `data=interference`."""
    interference_hidden_ratio: Count = 4
    """Titans' `model.hidden_ratio` in the runs on `data=interference`."""
    study_recipe: Overrides
    """Overrides for the training jobs of the `layouts`, `scaling`, `optimizers` and `resets`
    studies."""
    longer_samples: Count | None = None
    """The number of longer sequences that the `layouts` study scores. Null uses the same number as
    at the training context."""
    tuning_seeds: Some[Whole] = Field([100])
    """The seeds used to choose each arm's learning rate. They must differ from
    `proteus.study_seeds`."""
    rates: Some[Positive] = Field([2e-4, 4e-4, 8e-4])
    """The learning rates that each arm of the `layouts`, `scaling`, `optimizers` and `resets`
    studies tries. Give at least three."""
    further_rates: Annotated[int, Field(ge=0, le=16)] = 2
    """How many more learning rates an arm may try while its best one is the lowest or highest so
    far."""
    layouts_models: Several[Name] = Field(["comba", "titans"])
    """The models of the `layouts` study. If empty, it uses `proteus.study_model`."""
    layouts: Some[Layout] = Field(list(get_args(Layout)))
    """The [layouts](models.md#what-a-block-is) that the `layouts` study compares with the
    baseline."""
    head_blocks: Annotated[int, Field(ge=2)] = 3
    """The number of blocks when a block is a group of heads. The other layouts use 16. It must
    divide the number of heads."""
    study_layout: Layout = "keys"
    """The layout that Proteus uses in the `capacity`, `scaling`, `optimizers` and `resets` studies.
    The `layouts` study also compares the other layouts with it."""
    capacity_models: Several[Name] = Field(["comba", "titans"])
    """The models of the `capacity` study. If empty, it uses `proteus.study_model`."""
    capacity: Overrides
    """Overrides for the `capacity` study's runs, which train on `data=mqar`."""
    capacity_head_dims: Some[Count] = Field([16, 32, 64, 128])
    """The head widths of the `capacity` study, which set the size of the state."""
    capacity_rates: Several[Positive] = Field([1e-3, 3e-3, 1e-2])
    """The learning rates of the `capacity` study. If empty, it uses `proteus.rates`."""
    scaling_models: Several[Name] = Field(["comba"])
    """The models of the `scaling` study. If empty, it uses `proteus.study_model`."""
    scaling_expansions: Several[Count] = Field([2, 4])
    """The factors by which the `scaling` study widens the memory."""
    scaling_contexts: Several[Pair[Count]] = Field([[2048, 256], [32768, 16]])
    """The `scaling` study's additional training contexts, each as `[context, batch size]`. Choose
    the batch size to keep the tokens per step constant."""
    scaling_steps: Several[Count] = Field([5960, 23842])  # a sixteenth and a quarter of 760m's
    """The `scaling` study's additional numbers of training steps."""
    ablation_models: Some[Name] = Field(["comba"])
    """The models of the `optimizers` and `resets` studies."""


class ReproduceConfig(verbs.ReproduceConfig):
    yaml_file = "proteus/reproduce.yaml"

    proteus: Scale


class PrepareTargetConfig(Tokenizing, ReproduceConfig):
    pass


class PilotTargetConfig(verbs.Piloted, ReproduceConfig):
    pass
