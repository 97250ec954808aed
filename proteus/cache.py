"""What a model remembers between calls."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from proteus.ops.state import select_rows, state_tensors


@dataclass
class ProteusCache:
    """Each layer's state and each row's position. A forward pass updates it in place.

    Its size is constant for recurrent mixers, and grows with the text for attention.
    """

    states: list[Any] = field(default_factory=list)
    position: Tensor | None = None  # [B]: the real tokens seen, which the schedule counts
    columns: int = 0  # the tokens seen with padding, which `generate` counts

    # `generate` asks these of any cache. A memory cannot be rolled back.
    is_compileable: ClassVar[bool] = False
    is_croppable: ClassVar[bool] = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keep the rows `beam_idx`, in that order."""
        self.states = [select_rows(state, beam_idx) for state in self.states]
        self.position = select_rows(self.position, beam_idx)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in state_tensors(tuple(self.states)))
