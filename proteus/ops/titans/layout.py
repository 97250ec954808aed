"""The tensor layouts that both forms of Titans use: a chunk's coefficients, and the packed state.

With W the weights at the start of a chunk, Z their velocity, and every gradient u taken at W,

    W[t] = kept[t] W + carried[t] Z + Σ_s steps[t, s] u[s]

These coefficients are called `shares` in the code. They are computed from the gates under autograd,
so a kernel returns their gradient and never sees the gates.
"""

import torch
from torch import Tensor

from proteus.ops.chunks import LOG_FLOOR, zero_padded


def chunk_shares(
    rate: Tensor, momentum: Tensor, log_decay: Tensor, kept_rows: int | None = None
) -> Tensor:
    """Unroll the momentum and decay recurrences over each chunk of the gates [..., C].

    Returns:
        [..., kept_rows + C + 4, C], with these rows. A matrix is zero where t is before its row.

            kept_rows  kept[o, t], for a unit that opens at token o; C rows by default
            C          steps[t, s]ᵀ
            1          carried[t]
            1          the coefficient of u[s] in the last W
            1          the coefficient of u[s] in the last Z
            1          the coefficient of Z in the last Z, in column 0
    """
    size = rate.shape[-1]
    later = torch.ones(size, size, dtype=torch.bool, device=rate.device).triu(1)
    log_decay = log_decay.clamp(min=LOG_FLOOR)
    total = log_decay.cumsum(-1)
    gap = (total[..., None, :] - total[..., :, None]).triu()
    between = gap.clamp(min=LOG_FLOOR).exp().triu()
    kept = between[..., :kept_rows, :] * log_decay[..., :kept_rows, None].exp()
    # Products rather than logs, since the momentum may be zero.
    in_velocity = torch.where(later, momentum[..., None, :], 1.0).cumprod(-1).triu()
    coasted = (momentum[..., :1] * in_velocity[..., 0, :])[..., None, :]
    in_velocity = in_velocity * -rate[..., None]
    steps = in_velocity @ between
    ends = torch.stack([steps[..., -1], in_velocity[..., -1]], -2)
    return torch.cat([kept, steps, coasted @ between, ends, coasted.flip(-1)], -2)


def pack_state(weights: Tensor, velocity: Tensor, more_width: int, more_units: int) -> Tensor:
    """Two of [B, H, 2, K, D] -> [B*H, 4, D, K]: w1, z1, w2 and z2, with K and D padded by zeros."""
    packed = zero_padded(torch.stack([weights, velocity], 3).mT, more_width, more_units)
    return packed.view(-1, 4, *packed.shape[-2:])


def unpack_state(packed: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Undo `pack_state`: return the weights and the velocity, each of `shape`."""
    batch, heads, _, width, units = shape
    state = packed.view(batch, heads, 2, 2, *packed.shape[-2:])[..., :units, :width].mT
    weights, velocity = state.unbind(3)
    return weights, velocity
