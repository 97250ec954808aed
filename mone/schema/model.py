"""The `backbone` and `memory` keys."""

from typing import Annotated, Literal

from pydantic import Field

from common.config.fields import (
    LATER,
    Count,
    Fraction,
    Limit,
    Location,
    NonNegative,
    Positive,
    Seed,
    Whole,
)
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError

TINY = "tiny"  # the name of the backbone that is pretrained locally


class Backbone(Section):
    chosen_by = "name"
    fills_defaults = False

    name: Location
    """The frozen backbone: a Hub id, a folder, or `tiny`, which is built and pretrained locally."""

    @property
    def is_tiny(self) -> bool:
        return self.name == TINY

    @classmethod
    def unknown_keys(cls, values: Values) -> list[str]:
        """`backbone=tiny backbone.name=...` puts another backbone into the tiny one's recipe."""
        has_recipe = values.keys() >= TinyBackbone.model_fields.keys() - {"circuit", "pairs"}
        return super().unknown_keys(values | {"name": TINY} if has_recipe else values)


class TinyBackbone(Backbone, when=TINY):
    hidden_size: Annotated[Count, Limit(2**14)]
    """The backbone's width."""
    num_hidden_layers: Annotated[Count, Limit(2**10)]
    """The backbone's number of layers."""
    num_heads: Count
    """The backbone's number of attention heads. The width must be a multiple of twice this
    number."""
    steps: Count
    """The number of optimizer steps for pretraining the backbone."""
    batch_size: Annotated[Count, Limit(2**16)]
    """The batch size for pretraining the backbone."""
    lr: Positive
    """The peak learning rate for pretraining the backbone."""
    seed: Seed
    """The seed for pretraining the backbone."""
    circuit: Annotated[bool, LATER] = True
    """Initialize the backbone as an induction circuit. False initializes it randomly."""
    pairs: Annotated[bool, LATER] = False
    """Add a pretraining loss that makes the last layer's input show each token and the one before
    it. A backbone without `backbone.circuit` needs this to learn to copy."""

    def require_even_heads(self) -> None:
        """Rotary positions turn pairs of coordinates."""
        if self.hidden_size % (step := 2 * self.num_heads):
            raise UserError(
                f"backbone.hidden_size={self.hidden_size} must be a multiple of {step}."
            )


class MemoryKeys(Section):
    segment: Annotated[Count, Limit(2**17)]
    """The segment length in tokens. The fast weights are updated once per segment."""
    overlap: Annotated[Whole, LATER] = 0
    """The number of preceding tokens that the backbone sees before each segment. They are not
    written again. The maximum is `memory.segment` or 512, whichever is larger."""
    heads: Annotated[Count, Limit(2**10)]
    """The number of fast-weight networks per layer."""
    layers: Count | Annotated[list[Whole], Field(min_length=1)] | None
    """The layers that get a memory. A number `n` means the last `n` layers, a list gives their
    indices, and null means all."""
    rank: Annotated[Count, Limit(2**14)]
    """The rank of the adapters (LoRA) on q, k, v and o."""
    alpha: Positive
    """The LoRA alpha of the adapters."""
    read_while_writing: bool
    """Let a segment's tokens read what earlier segments wrote. It needs
    `memory.adapt_while_writing=true`. See the [switches](mone.md#switches)."""
    adapt_while_writing: bool
    """Apply the adapters while writing. False runs segments through the plain backbone."""
    momentum: bool
    """Update the fast weights with momentum."""
    renormalize: bool
    """Rescale each row of the fast weights to its previous norm after an update. Without this, the
    weights can overflow."""
    renormalize_output: bool
    """Renormalize the output matrix too. If false, that matrix accumulates its writes."""
    local_positions: bool
    """Restart positions at 0 in every segment and in the question."""
    sparsity: NonNegative
    """The loss weight of the mean log write rate, which discourages writing filler tokens."""
    sparsity_after: Fraction
    """The fraction of the training steps after which the sparsity loss starts."""
    start_rate: Positive
    """The initial write rate. `memory.init=answers` fits the rates instead."""
    start_momentum: Annotated[float, Field(gt=0, le=0.999)]
    """The initial momentum."""
    start_gate: Positive
    """The initial output gate."""
    standardize: bool
    """Initialize the scales and shifts on training text, so that q and k have mean 0 and
    variance 1."""
    key_lags: Annotated[list[Whole] | None, Limit(2**17)] = None
    """One [lag](mone.md#lagged-heads) per head. A head with lag `n` stores each value under the
    token `n` positions earlier. Lags cannot be combined with calibration or the addressing loss."""
    blocks: Annotated[Count, Limit(2**20), LATER] = 1
    """The number of [blocks](mone.md#blocks) in which the hidden units unlock as segments are
    written. With 1, all units are open from the start."""
    horizon: Annotated[Count | None, Limit(2**20)] = None
    """The number of segments over which the blocks open. Null uses the number of segments in
    `data.context`."""
    token_gate: Annotated[bool, LATER] = False
    """Scale each head's output by a gate, which is the SiLU of a linear map of the token."""
    rope: Annotated[bool, LATER] = False
    """Apply rotary position embeddings to the memory's keys and queries."""
    own_adapters: Annotated[bool, LATER] = False
    """Give the memory its own full-width adapters for q, k and v, and give its attention entries
    their own for k and v. False shares the attention's adapters."""
    adapted_layers: list[Whole] | None = None
    """The indices of the layers whose attention gets adapters. Null uses the layers with a
    memory."""
    init: Annotated[Literal["backbone", "answers", "calibrated", "random"], LATER] = "random"
    """How the [start values](mone.md#start-values) are chosen. `backbone` derives them from the
    backbone's activations, and `answers` also fits the addresses to the training answers.
    `calibrated` [computes a read-out too](mone.md#calibration). All but `random` need
    `memory.own_adapters=true` and `memory.standardize=false`."""
    calibration_samples: Annotated[Count, Limit(10**6), LATER] = 256
    """The number of training examples used by `memory.init=answers` or `calibrated`."""
    lookback: Annotated[bool, LATER] = False
    """Also calibrate attention heads below the first memory layer to expose earlier tokens. It
    needs `memory.init=calibrated`."""
    addressing: Annotated[NonNegative, LATER] = 0.0
    """The weight of the [addressing loss](mone.md#calibration)."""
    silence_filler: Annotated[bool, LATER] = True
    """Make calibration and the addressing loss suppress writes of everything except answers. False
    initializes every token's write rate to `memory.start_rate`."""
    copy_suppression: Annotated[bool, LATER] = False
    """Make calibration cancel the tokens that the model has already output, so that an FWE answer
    moves on to the next most frequent word. It needs `memory.init=calibrated`."""
    token_values: Annotated[bool, LATER] = False
    """Compute the memory's values from each token's embedding instead of from the layer's input."""
    earlier_entries: Annotated[bool, LATER] = True
    """Let a token also attend to the memory entries of earlier tokens. If false, it attends only to
    its own entry."""
    early_exit: Annotated[bool, LATER] = False
    """In training, predict from the last memory layer's attention and skip the later layers. It
    needs `memory.init=calibrated`."""
