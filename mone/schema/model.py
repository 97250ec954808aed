"""The model's `backbone` and `memory` keys, and its training's `init`, `calibration` and `loss`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from common.config.fields import (
    Count,
    Fraction,
    ImportPath,
    Limit,
    Location,
    NonNegative,
    Positive,
    Seed,
    Whole,
)
from common.config.section import Section
from common.config.values import Values
from common.errors import UserError, require_number

TINY = "tiny"  # the name of the backbone that is pretrained locally
PAPER, SLOTS = "paper", "slots"  # the built-in kinds of memory
PAPERS_KEYS = (
    "momentum",
    "renormalize",
    "renormalize_output",
    "token_gate",
    "rope",
    "own_adapters",
    "token_values",
    "key_lags",
    "blocks",
)


class Backbone(Section):
    chosen_by = "name"

    name: Location
    """The frozen backbone: a Hub id, a folder, or `tiny`, which is built and pretrained locally."""

    @property
    def is_tiny(self) -> bool:
        return self.name == TINY

    @classmethod
    def unknown_keys(cls, values: Values) -> list[str]:
        """`recipe=tiny backbone.name=...` replaces the model alone, and ignores its other keys."""
        return super().unknown_keys(values | {"name": TINY} if "seed" in values else values)


class TinyBackbone(Backbone, when=TINY):
    hidden_size: Annotated[Count, Limit(2**14)] = 128
    """The backbone's width."""
    num_hidden_layers: Annotated[Count, Limit(2**10)] = 2
    """The backbone's number of layers."""
    num_heads: Count = 2
    """The backbone's number of attention heads. The width must be a multiple of twice this
    number."""
    steps: Count = 1200
    """The number of optimizer steps for pretraining the backbone."""
    batch_size: Annotated[Count, Limit(2**16)] = 12
    """The batch size for pretraining the backbone."""
    lr: Positive = 2e-3
    """The peak learning rate for pretraining the backbone."""
    seed: Seed = 0
    """The seed for pretraining the backbone."""
    circuit: bool = True
    """Initialize the backbone as an induction circuit. False initializes it randomly."""
    pairs: bool = False
    """Add a pretraining loss that makes the last layer's input show each token and the one before
    it. A backbone without `backbone.circuit` needs this to learn to copy."""

    @model_validator(mode="after")
    def _has_even_heads(self) -> Self:
        """Rotary positions turn pairs of coordinates."""
        if self.hidden_size % (step := 2 * self.num_heads):
            raise UserError(
                f"backbone.hidden_size={self.hidden_size} must be a multiple of {step}."
            )
        return self


class MemoryKeys(Section):
    """All that defines a trained model's writes and answers. A saved model holds these keys."""

    chosen_by = "kind"
    is_open = True

    kind: ImportPath = PAPER
    """The kind of memory: `paper`, [`slots`](mone.md#slots), or `module.Class` for
    [your own](extending.md#a-kind-of-memory). `memory=` sets it, with the keys that suit it."""
    segment: Annotated[Count, Limit(2**17)] = 512
    """The segment length in tokens. The fast weights are updated once per segment."""
    heads: Annotated[Count, Limit(2**10)] = 4
    """The number of fast-weight networks per layer."""
    layers: Count | Annotated[list[Whole], Field(min_length=1)] | None = None
    """The layers that get a memory. A number `n` means the last `n` layers, a list gives their
    indices, and null means all."""
    rank: Annotated[Count, Limit(2**14)] = 128
    """The rank of the adapters (LoRA)."""
    alpha: Positive = 128.0
    """The LoRA alpha of the adapters."""
    read_while_writing: bool = True
    """Let a segment's tokens read what earlier segments wrote. It needs
    `memory.adapt_while_writing=true`. See the [switches](mone.md#switches)."""
    adapt_while_writing: bool = True
    """Apply the adapters while writing. False runs segments through the plain backbone."""
    momentum: bool = True
    """Update the fast weights with momentum."""
    renormalize: bool = True
    """Rescale each row of the fast weights to its previous norm after an update. Without this, the
    weights can overflow."""
    renormalize_output: bool = True
    """Renormalize the output matrix too. If false, that matrix accumulates its writes."""
    local_positions: bool = True
    """Restart positions at 0 in every segment and in the question."""
    token_gate: bool = True
    """Scale each head's output by a gate, which is the SiLU of a linear map of the token."""
    rope: bool = True
    """Apply rotary position embeddings to the memory's keys and queries."""
    own_adapters: bool = True
    """Give the memory its own full-width adapters for q, k and v, and give its attention entries
    their own for k and v. False shares the attention's adapters."""
    adapted_layers: list[Whole] | None = Field(default=[])
    """The indices of the layers whose attention gets adapters on q, k, v and o. Null uses the
    layers with a memory."""
    overlap: Whole = 0
    """The number of preceding tokens that the backbone sees before each segment. They are not
    written again. The maximum is `memory.segment` or 512, whichever is larger."""
    token_values: bool = False
    """Compute the memory's values from each token's embedding instead of from the layer's input."""
    earlier_entries: bool = True
    """Let a token also attend to the memory entries of earlier tokens. If false, it attends only to
    its own entry."""
    key_lags: Annotated[list[Whole] | None, Limit(2**17)] = None
    """One [lag](mone.md#lagged-heads) per head. A head with lag `n` stores each value under the
    token `n` positions earlier. Lags need `init.name=random` and `loss.addressing=0`."""
    blocks: Annotated[Count, Limit(2**20)] = 1
    """The number of [blocks](mone.md#blocks) in which the hidden units unlock as segments are
    written. With 1, all units are open from the start."""
    horizon: Annotated[Count | None, Limit(2**20)] = None
    """The number of segments over which the blocks open. Null uses the number of segments in
    `data.context`."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.key_lags is not None and len(self.key_lags) != self.heads:
            raise UserError(
                f"memory.key_lags={self.key_lags} is not a list of {self.heads} numbers.",
                "Give one per head, or null.",
            )
        if self.overlap > (most := max(self.segment, 512)):
            raise UserError(
                f"memory.overlap={self.overlap} is more than the limit of {most} tokens.",
                "Use a smaller overlap, or a longer memory.segment.",
            )
        fields = MemoryKeys.model_fields
        changed = [key for key in PAPERS_KEYS if getattr(self, key) != fields[key].default]
        if changed and self.kind != PAPER:
            raise UserError(
                f"memory.{changed[0]} is for the paper's layer, and memory.kind is {self.kind}.",
                "Leave it out.",
            )
        if self.read_while_writing and not self.adapt_while_writing:
            raise UserError(
                "A segment cannot read the memory without the adapters.",
                "Set memory.adapt_while_writing=true, or memory.read_while_writing=false.",
            )
        return self

    def layer_indices(self, depth: int) -> list[int]:
        """Return the layers with a memory, in a backbone of `depth` layers."""
        if isinstance(self.layers, list):
            require_number("memory.layers", max(self.layers), whole=True, at_most=depth - 1)
            return sorted(set(self.layers))
        count = self.layers or depth
        require_number("memory.layers", count, whole=True, at_least=1, at_most=depth)
        return list(range(depth - count, depth))

    def adapted_indices(self, depth: int) -> list[int]:
        """Return the layers whose attention has adapters."""
        if self.adapted_layers is None:
            return self.layer_indices(depth)
        for index in self.adapted_layers:
            require_number("memory.adapted_layers", index, whole=True, at_most=depth - 1)
        return sorted(set(self.adapted_layers))


class PaperKeys(MemoryKeys, when=PAPER):
    pass


class SlotKeys(MemoryKeys, when=SLOTS):
    slots: Annotated[Count, Limit(2**20)] = 8192
    """The number of slots. Once each holds a run, a further run replaces the oldest."""
    run: Annotated[Count, Limit(2**8)] = 4
    """The number of tokens that are written to one slot."""
    types: Annotated[Count, Limit(2**10)] = 14
    """The width of the keys under which a slot holds the tokens that may start an answer."""
    width: Annotated[Count, Limit(2**14)] = 160
    """The width of the networks that encode the text and the question."""

    @model_validator(mode="after")
    def _fits_the_ring(self) -> Self:
        if self.segment % self.run or self.segment > self.slots * self.run:
            raise UserError(
                f"memory.segment={self.segment} must be a multiple of memory.run={self.run}, and "
                f"at most the {self.slots * self.run:,} tokens that fill the slots."
            )
        if self.layers != 1 and not (isinstance(self.layers, list) and len(self.layers) == 1):
            raise UserError("Slots read one layer.", "Choose it, as in memory.layers=[6].")
        if not self.local_positions:
            raise UserError("Slots need memory.local_positions=true.")
        return self


class Init(Section):
    name: Literal["backbone", "answers", "fitted", "calibrated", "random"] = "backbone"
    """The [initialization](mone.md#initialization) of the trained weights. `backbone` derives them
    from the backbone's activations, and `answers` also fits the addresses to the training answers.
    `fitted` [finishes that fit](mone.md#a-fitted-memory), and leaves only the entries to training.
    `calibrated` [computes a read-out too](mone.md#calibration). All but `random` need
    `memory.own_adapters=true`."""
    samples: Annotated[Count, Limit(10**6)] = 256
    """The number of training examples that `answers`, `fitted` and `calibrated` use."""
    rate: Positive = 0.002
    """The initial write rate. `answers` and `fitted` fit the rates instead."""
    momentum: Annotated[float, Field(gt=0, le=0.999)] = 0.5
    """The initial momentum of the fast weights."""
    gate: Positive = 0.1
    """The initial output gate."""


class Calibration(Section):
    """The [aids](mone.md#calibration) of `init.name=calibrated`."""

    lookback: bool = False
    """Also calibrate attention heads below the first memory layer to expose earlier tokens."""
    early_exit: bool = False
    """In training, predict from the last memory layer's attention and skip the later layers."""
    copy_suppression: bool = False
    """Cancel the tokens that the model has already output, so that an FWE answer moves on to the
    next most frequent word."""
    silence_filler: bool = True
    """Make calibration and the addressing loss suppress writes of everything except answers. False
    initializes every token's write rate to `init.rate`."""


class Loss(Section):
    """The weights of the [losses](mone.md#extra-losses) beside that on the answer."""

    addressing: NonNegative = 0.0
    """The weight of the addressing loss, which trains keys, queries and write rates directly."""
    distillation: NonNegative = 0.0
    """The weight of the KL divergence from the backbone with the context in its prompt."""
    sparsity: NonNegative = 0.0
    """The weight of the mean log write rate, which discourages writing filler tokens."""
    sparsity_after: Fraction = 0.3
    """The fraction of the training steps after which the sparsity loss starts."""
