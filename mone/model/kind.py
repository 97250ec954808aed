"""What a kind of memory must define. `memory.kind` chooses one, and docs/extending.md adds one."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from mone.model.adapters import AdaptedAttention, Attention, Projections
from mone.model.segments import Segment, TokenFeatures
from mone.schema.model import MemoryKeys

# What a layer keeps of a text: a named tuple of tensors of fixed sizes, each with the batch first.
LayerState = Any


class MemoryKind(nn.Module, ABC):
    """The trained weights of one layer's memory. Its state is passed in and out."""

    def __init__(self, attention: Attention, settings: MemoryKeys) -> None:
        super().__init__()
        self.settings = settings
        self.hidden = attention.q_proj.in_features

    @abstractmethod
    def unwritten(self, batch: int) -> LayerState:
        """Return the state before any text."""

    @abstractmethod
    def write_segment(
        self, state: LayerState, seen: Projections, features: TokenFeatures, segment: Segment
    ) -> LayerState:
        """Return a new state. Tokens that are not `segment.real` must leave no trace in it."""


class AttendedMemory(MemoryKind):
    """A memory that each token reads, for a further key and value in its layer's attention."""

    @abstractmethod
    def recall(self, state: LayerState, x: Tensor, q: Tensor, features: TokenFeatures) -> Tensor:
        """Return [B, T, hidden], from the layer's normed input and its attention's queries.

        A state of one row must serve any batch.
        """

    def entry(self, recalled: Tensor, attention: AdaptedAttention) -> tuple[Tensor, Tensor]:
        """Return the key and the value of what was recalled."""
        return attention.project("k_proj", recalled), attention.project("v_proj", recalled)
