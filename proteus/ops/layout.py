"""Block layouts: which axis of a memory the blocks divide. The paper says only rows or columns.

    axis     the mask covers                            with `renormalize`
    keys     K, or Titans' hidden units                 q, k and p keep their norms; Titans'
                                                        activations grow by sqrt(D / open)
    values   V                                          the open values grow by sqrt(V / open)
    heads    H                                          the layer scales its normalized heads

Each layout only transforms a rule's inputs and outputs, so it runs on any kernel. Zeroing a value's
coordinate locks it: its part of the memory starts at zero, so its error and its update are zero.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from common.base.schedule import AXES


class BlockLayout(NamedTuple):
    axis: str = "keys"
    renormalize: bool = False


PLAIN = BlockLayout()
LAYOUTS = tuple(BlockLayout(axis, renormalize) for axis in AXES for renormalize in (False, True))


def open_gain(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return sqrt(width / open): bool [..., width] -> [..., 1]."""
    return (mask.shape[-1] / mask.sum(-1, keepdim=True).clamp(min=1).to(dtype)).sqrt()


def open_scale(mask: Tensor, renormalize: bool, dtype: torch.dtype) -> Tensor:
    """Return what multiplies each coordinate, which is zero for a locked one: [..., width]."""
    return mask * open_gain(mask, dtype) if renormalize else mask.to(dtype)


def keep_length(x: Tensor, mask: Tensor) -> Tensor:
    """Mask x [B, T, H, K] and rescale it to its original norm. `mask` is [B, T, K]."""
    part = x * mask[:, :, None]
    whole, left = (y.square().sum(-1, keepdim=True) + 1e-12 for y in (x, part))
    return part * (whole / left).sqrt()
