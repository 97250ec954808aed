"""The paper's schedule as a mask. `common.base.schedule` has every schedule, for MoNe too."""

import torch
from torch import Tensor

from common.base.schedule import Schedule


def block_mask(length: int, dim: int, blocks: int, horizon: int) -> Tensor:
    """Return the paper's uniform schedule for positions 1..length, as bool [length, dim]."""
    return Schedule("uniform", blocks, horizon).mask(torch.arange(1, length + 1), dim)
