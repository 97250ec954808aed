"""`schedule=learned`: the positions at which one layer's blocks open, as a parameter."""

import torch
from torch import Tensor, nn

from common.base.schedule import Schedule


class LearnedOpenings(nn.Module):
    """A softmax divides the horizon into the gaps between openings, so they keep their order.

    A step has no gradient, so in training a block fades in along a ramp that is centred on its
    opening. Before the ramp it is locked as under any schedule.
    """

    def __init__(self, schedule: Schedule, width: int) -> None:
        super().__init__()
        self.width = len(schedule.block_of(width))  # which refuses too many blocks
        self.gaps = nn.Parameter(torch.empty(schedule.blocks - schedule.head_start))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gaps)

    def mask(self, position: Tensor, schedule: Schedule) -> Tensor:
        """position [..., T] -> bool [..., T, width]."""
        return self._by_coordinate(self(position, schedule) > 0, schedule)

    def gate(self, position: Tensor, schedule: Schedule) -> Tensor:
        """position [..., T] -> [..., T, width], from 0 for a locked coordinate to 1."""
        ramp = schedule.options["ramp"] * schedule.horizon / schedule.blocks
        along = (self(position, schedule) / ramp + 0.5).clamp(0, 1)
        return self._by_coordinate(along * along * (3 - 2 * along), schedule)

    def forward(self, position: Tensor, schedule: Schedule) -> Tensor:
        """Return the positions since each later block opened: [..., T, those blocks].

        A token's middle counts, which spares ties. `gaps` is read here alone, as offloading
        brings a module's weights in only for its forward pass.
        """
        shares = self.gaps.to(torch.promote_types(self.gaps.dtype, torch.float32)).softmax(0)
        return (position[..., None] - 0.5) - schedule.horizon * shares.cumsum(0)[:-1]

    def _by_coordinate(self, later: Tensor, schedule: Schedule) -> Tensor:
        first = later.new_ones(*later.shape[:-1], 1 + schedule.head_start)
        return torch.cat([first, later], -1)[..., schedule.table(self.width, later.device)[0]]
