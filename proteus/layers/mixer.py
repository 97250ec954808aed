"""What a block asks of the layer that mixes tokens."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from common.base.schedule import Schedule
from common.errors import UserError
from proteus.ops.layout import PLAIN


class Tokens(NamedTuple):
    """Where the tokens of one forward pass stand."""

    position: Tensor  # [B or 1, T]: counted from 1 over real tokens, across calls
    real: Tensor | None  # bool [B, T], or None if nothing is padding
    schedule: Schedule


class Mixer(nn.Module, ABC):
    """Built as `Mixer(config, **config.mixer_options)`."""

    # How many coordinates the schedule divides into blocks; None where there is no memory.
    memory_width: int | None = None

    def block_width(self, schedule: Schedule) -> int | None:
        """Return how many coordinates `schedule` divides, unless this mixer cannot take it."""
        if (schedule.axis, schedule.renormalize) != PLAIN and self.memory_width is not None:
            raise UserError(
                f"{type(self).__name__} takes neither schedule.axis nor schedule.renormalize.",
                "Leave them out, or choose another model.mixer, such as titans.",
            )
        return self.memory_width

    @abstractmethod
    def forward(self, x: Tensor, tokens: Tokens, state: Any) -> tuple[Tensor, Any]:
        """Map x [B, T, hidden] to the same shape. `state` is None before the first token."""

    @abstractmethod
    def mixing_flops(self, context: int) -> float:
        """Return the forward FLOPs per token that are not in a linear layer."""
