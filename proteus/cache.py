"""The state that a model keeps between forward passes."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from common.errors import UserError
from proteus.ops.state import map_state, state_tensors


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
        rows = torch.as_tensor(beam_idx)
        # Under a `device_map`, the layers' states lie on several devices.
        self.position, *self.states = map_state(
            lambda tensor: tensor[rows.to(tensor.device)], (self.position, *self.states)
        )

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.position is not None:
            self.reorder_cache(torch.arange(len(self.position)).repeat_interleave(repeats))

    def reset(self) -> None:
        self.states, self.position, self.columns = [], None, 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise UserError(
                "A ProteusCache cannot be rolled back.", "Keep a `copy.deepcopy` to return to."
            )

    def activate_past_recording(self, **_: object) -> None:
        raise UserError(
            "Assisted decoding rolls the cache back, which a ProteusCache cannot do.",
            "Leave out `assistant_model` and `prompt_lookup_num_tokens`.",
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in state_tensors(tuple(self.states)))
