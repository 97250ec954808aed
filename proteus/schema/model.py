"""The `model` and `schedule` keys. Each built-in mixer and schedule is a kind of its section."""

from typing import Annotated, Literal

from pydantic import Field

from common.config.fields import (
    Count,
    Fraction,
    ImportPath,
    Length,
    Limit,
    Name,
    NonNegative,
    Positive,
)
from common.config.section import Section

# Defaults that the mixers' constructors have too, since a hybrid's layer may get no options.
SWLA_WINDOW = 2
TITANS_CHUNK, TITANS_HIDDEN_RATIO = 16, 4
ROPE_THETA = 10000.0


class Model(Section):
    """Every key but `name` is also an argument of `ProteusConfig`, with the same default."""

    chosen_by = "mixer"
    is_open = True

    name: Name
    """The name of the chosen `model=`."""
    mixer: ImportPath = "titans"
    """The sequence mixer: a built-in rule's name, `attention`, `window`, `titans_mag`, or
    `module.Class` for [your own](extending.md)."""
    pattern: Annotated[list[str], Field(min_length=1)] | None = None
    """The mixers of a [hybrid](models.md#hybrids), such as `[comba,window]`. The pattern repeats
    over the layers. Null uses `model.mixer` in every layer."""
    attention_window: Annotated[Count | None, Limit(2**24)] = None
    """The size of the sliding attention window in tokens, including the current token. Null uses a
    quarter of the training context."""
    hidden_size: Annotated[Count, Limit(2**16)] = 768
    """The model's width."""
    num_hidden_layers: Annotated[Count, Limit(2**12)] = 12
    """The number of layers."""
    num_heads: Count | None = None
    """The number of [heads](models.md#heads). Null uses as many as fill `model.hidden_size`."""
    head_dim: Annotated[Count | None, Limit(2**16)] = None
    """The width of a head. Null divides `model.hidden_size` among `model.num_heads` heads, or uses
    64 if that is null too."""
    value_expansion: Annotated[Positive, Limit(2**10)] = 1
    """The width of a matrix memory's values, as a multiple of `model.head_dim`."""
    intermediate_size: Annotated[Count | None, Limit(2**20)] = None
    """The MLP's width. Null chooses it so that each layer has 12 x `hidden_size`² parameters, for
    any mixer."""
    tie_word_embeddings: bool = False
    """Share one matrix between the input embedding and the output head."""
    start_as_lookup: bool = False
    """Initialize a recurrent mixer as a lookup: a query matches the key that follows an earlier
    occurrence of its own token, and so retrieves what came next."""
    conv_size: Annotated[Count, Limit(2**16)] = 4
    """The kernel size of a recurrent mixer's convolution."""
    memory_expansion: Annotated[Count, Limit(2**10)] = 1
    """A multiplier for the width of the keys, or for the number of Titans' hidden units."""
    write: bool = True
    """Write to the memory. Set it to false for a control run whose memory is never written."""
    periods: Annotated[list[Count], Field(min_length=1)] | None = None
    """The update period of each MLP in [Hope's](models.md#hope-attention) chain, in optimizer
    steps."""
    decay_locked: bool = False
    """Apply weight decay to Hope's locked units, as the paper's formula does."""
    restart_bias_correction: bool = True
    """Restart Adam's bias correction for each of Hope's blocks when that block opens."""
    mask_forward: bool = False
    """Leave Hope's locked units out of the forward pass."""
    rms_norm_eps: Positive = 1e-6
    """The epsilon of the RMS norms."""
    use_cache: bool | None = None
    """Whether a forward pass returns a cache. Null returns one unless the output is a tuple."""
    output_hidden_states: bool | None = False
    """Whether a forward pass returns each layer's output, as in transformers."""
    return_dict: bool | None = True
    """Whether a forward pass returns named outputs, as in transformers."""


class MatrixMemory(Model, when=("comba", "deltanet", "gated_deltanet", "kda", "retnet")):
    pass


class Swla(Model, when="swla"):
    window: Annotated[Count, Limit(2**12)] = SWLA_WINDOW
    """The number of key-value pairs that each token writes."""


class Titans(Model, when=("titans", "titans_mag", "titans_v1")):
    chunk: Count = TITANS_CHUNK
    """The chunk size in tokens. The memory's gradients are evaluated at the weights from the start
    of each chunk."""
    hidden_ratio: Annotated[Count, Limit(2**10)] = TITANS_HIDDEN_RATIO
    """The memory's hidden width, as a multiple of the key width."""


class Attention(Model, when=("attention", "window")):
    rope_theta: Positive = ROPE_THETA
    """The base of the rotary position embeddings."""


class ScheduleKeys(Section):
    chosen_by = "name"
    is_open = True

    name: ImportPath
    """A built-in [schedule](models.md#schedules), or `module.function` for your own."""
    blocks: Count = 16
    """The number of blocks that the memory is divided into. 1 gives the baseline without
    Proteus."""
    horizon: Length
    """The number of token positions over which the blocks open. For Hope, it counts training
    steps."""
    start: Fraction = 0.0
    """The fraction of the blocks that is open from the first position."""
    axis: Literal["keys", "values", "heads"] = "keys"
    """The [axis that is divided into blocks](models.md#what-a-block-is). For Titans, `keys` means
    the hidden units."""
    renormalize: bool = False
    """Rescale the open part of the memory to match the magnitude of the whole."""


class Uniform(ScheduleKeys, when="uniform"):
    pass


class Power(ScheduleKeys, when="power"):
    exponent: Positive = 0.5
    """The exponent of the schedule. Values below 1 open the blocks earlier than `uniform`, and
    values above 1 open them later."""


class Constant(ScheduleKeys, when="constant"):
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The fraction of the blocks that is open at every position."""


class Learned(ScheduleKeys, when="learned"):
    ramp: Positive = 2.0
    """The length of a block's fade-in during training, as a multiple of `horizon / blocks`
    positions."""
    lr_share: NonNegative = 10.0
    """The learning rate of the blocks' opening positions, as a multiple of `optimizer.lr`."""


class Stretch(Section):
    horizon: Length | None = None
    """Stretch a trained model's block schedule over this many positions. Null keeps the trained
    horizon."""
