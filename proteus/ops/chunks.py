"""Cutting sequences into chunks, and the decay between the steps of a chunk."""

import torch
import torch.nn.functional as F
from torch import Tensor

# exp(-60) is below every tolerance, and far above the denormals that slow a CPU a hundredfold.
LOG_FLOOR = -60.0


def split_chunks(x: Tensor, size: int) -> Tensor:
    """Cut [B, T, H, ...] into contiguous [N, B*H, size, ...], padding the last with zeros."""
    if missing := -x.shape[1] % size:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing))
    x = x.unflatten(1, (-1, size)).movedim((1, 3), (0, 2))
    return x.contiguous().flatten(1, 2)


def join_chunks(x: Tensor, batch: int, length: int) -> Tensor:
    """Undo `split_chunks`: [N, B*H, C, ...] -> [B, length, H, ...]."""
    return x.unflatten(1, (batch, -1)).movedim((0, 2), (1, 3)).flatten(1, 2)[:, :length]


def decay_from_start(log_decay: Tensor) -> Tensor:
    """Return the cumulative decay from the start of a chunk through each step: [..., time]."""
    return log_decay.cumsum(-1).clamp(min=LOG_FLOOR).exp()


def decay_between(log_decay: Tensor) -> Tensor:
    """Return the cumulative decay from a write at step j to step i (zero if j > i).

    Args:
        log_decay: [..., time], at most 0.

    Returns:
        [..., time (i), time (j)].
    """
    total = log_decay.clamp(min=LOG_FLOOR).cumsum(-1)
    # Mask before exp: future gaps are positive, overflow, and turn the gradient into NaN.
    gap = (total[..., :, None] - total[..., None, :]).tril()
    return gap.clamp(min=LOG_FLOOR).exp().tril()


def zero_padded(x: Tensor, columns: int, rows: int = 0) -> Tensor:
    """Return `x` contiguous, with zeros after its last two axes."""
    return (F.pad(x, (0, columns, 0, rows)) if columns or rows else x).contiguous()


def opening_tokens(mask: Tensor | None, batch: int, width: int, device: torch.device) -> Tensor:
    """Return [B, width]: the index of the token at which each coordinate opens."""
    if mask is None:
        return torch.zeros(batch, width, dtype=torch.long, device=device)
    return (mask.shape[1] - mask.sum(1, dtype=torch.int32)).long().expand(batch, -1)
