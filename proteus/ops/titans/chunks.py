"""Titans, a chunk at a time, under autograd.

With every gradient u of a chunk taken at one anchor, and W and Z the chunk's first state,

    W[t] = W₀ + kept[t] (W - W₀) + carried[t] Z + Σ_s steps[t, s] u[s]

Each u[s] is an outer product, so both layers are read with attention-like products. W - W₀ and Z
are zero on a locked unit, so masking the activations is exact.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from proteus.ops.chunks import LOG_FLOOR

# The constants in the curvature bound, which `titans.rule` defines.
FLOOR, ERROR_WEIGHT = 0.01, 2.0**-10
# Autograd keeps every chunk's state. Past this many elements of weights (64 MB in float32), only a
# span of that size is held at a time, and recomputed.
STATE_BUDGET = 2**24


class TitansState(NamedTuple):
    """Each tensor stacks w1 and w2ᵀ, so that a hidden unit is one column of both."""

    weights: Tensor  # [B, H, 2, K, D]: W
    velocity: Tensor  # [B, H, 2, K, D]: Z
    anchor: Tensor  # [B, H, 2, K, D]: W°
    offset: Tensor  # [B]: the tokens seen since W°


def unit_scale(units: int) -> float:
    """The mean square of silu over N(0, 1) is 0.36, so this gives h about unit length."""
    return (0.36 * units) ** -0.5


def inner_step(
    w1: Tensor, w2: Tensor, units: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the factors of each token's u: kᵀ delta_hidden for w1, and delta_yᵀ active for w2.

    They are in closed form, since autograd cannot run under inference mode.

    Args:
        w1, w2: [B, H, K, D].
        units: [B or 1, H or 1, C, D], what multiplies each unit's activation.
        k, v: [B, H, C, K].
    """
    hidden = k @ w1
    gate = hidden.sigmoid()
    active, slope = units * hidden * gate, units * gate * (1 + hidden * (1 - gate))
    error = k + active @ w2.mT - v
    curvature = active.square() + slope.square() * w2.square().sum(-2, keepdim=True)
    bound = FLOOR + curvature.sum(-1) + ERROR_WEIGHT * error.square().sum(-1)
    delta_y = error / bound[..., None]
    return active, slope * (delta_y @ w2), delta_y


def chunk_shares(rate: Tensor, momentum: Tensor, log_decay: Tensor) -> Tensor:
    """Unroll the momentum and decay recurrences over each chunk of the gates [..., C].

    This runs under autograd for every kernel, which returns its gradient and never sees the gates.

    Returns:
        [..., C + 5, C], with these rows:

            1  kept[t]
            C  steps[t, s]ᵀ, which is zero where t is before s
            1  carried[t]
            1  the coefficient of u[s] in the last W
            1  the coefficient of u[s] in the last Z
            1  the coefficient of Z in the last Z, in column 0
    """
    size = rate.shape[-1]
    later = torch.ones(size, size, dtype=torch.bool, device=rate.device).triu(1)
    log_decay = log_decay.clamp(min=LOG_FLOOR)
    total = log_decay.cumsum(-1)
    gap = (total[..., None, :] - total[..., :, None]).triu()
    between = gap.clamp(min=LOG_FLOOR).exp().triu()
    kept = between[..., :1, :] * log_decay[..., :1, None].exp()
    # Products rather than logs, since the momentum may be zero.
    in_velocity = torch.where(later, momentum[..., None, :], 1.0).cumprod(-1).triu()
    coasted = (momentum[..., :1] * in_velocity[..., 0, :])[..., None, :]
    in_velocity = in_velocity * -rate[..., None]
    steps = in_velocity @ between
    ends = torch.stack([steps[..., -1], in_velocity[..., -1]], -2)
    return torch.cat([kept, steps, coasted @ between, ends, coasted.flip(-1)], -2)


def run_chunks(
    w1: Tensor, state: TitansState, offset: int, chunk: int, tokens: tuple[Tensor, ...]
) -> tuple[Tensor, TitansState]:
    """Run rows with one offset. `tokens` are q, k, v, units and the gates, each [B, T, H, ...]."""
    length = tokens[0].shape[1]
    first = min(length, -offset % chunk)
    last = length - (length - first) % chunk
    span = chunk * max(8, STATE_BUDGET // state.weights.numel())
    edges = sorted({0, *range(first, last, span), last, length})
    sizes = [end - begin for begin, end in pairwise(edges)]
    run_span = _run_span
    if last - first > span and torch.is_grad_enabled():
        run_span = partial(checkpoint, _run_span, use_reentrant=False, preserve_rng_state=False)
    (weights, velocity, anchor), outputs = state[:3], []
    for end, *part in zip(edges[1:], *(x.split(sizes, 1) for x in tokens), strict=True):
        size = min(chunk, part[0].shape[1])
        output, weights, velocity = run_span(w1, weights, velocity, anchor, size, *part)
        anchor = anchor if (offset + end) % chunk else weights
        outputs.append(output)
    after = TitansState(weights, velocity, anchor, (state.offset + length) % chunk)
    return torch.cat(outputs, 1), after


def _run_span(
    initial: Tensor, weights: Tensor, velocity: Tensor, anchor: Tensor, size: int, *tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run whole chunks of `size` tokens, or one piece of a chunk."""
    q, k, v, units, *gates = (x.transpose(1, 2).unflatten(2, (-1, size)) for x in tokens)
    shares = chunk_shares(*gates).mT
    kept, steps, *others = shares.split([1, size, 1, 1, 1, 1], -1)  # [B, H, N, C, 1 or C]
    q_initial = (1 - kept) * (q @ initial[:, None])
    per_chunk = (q, k, v, units, q_initial, steps * (q @ k.mT), kept, steps, *others)
    (w1, w2), (z1, z2), (anchor1, anchor2) = (x.unbind(2) for x in (weights, velocity, anchor))
    outputs = []
    for piece in zip(*(x.unbind(2) for x in per_chunk), strict=True):
        q, k, v, units, q_initial, scores, kept, steps, carried, to_w, to_z, coast = piece
        active, delta_hidden, delta_y = inner_step(anchor1, anchor2, units, k, v)
        hidden = q_initial + (kept * q) @ w1 + (carried * q) @ z1 + scores @ delta_hidden
        read = units * F.silu(hidden)
        y = kept * (read @ w2.mT) + carried * (read @ z2.mT)
        outputs.append(q + y + (steps * (read @ active.mT)) @ delta_y)

        keep, carry, coast = kept[:, :, -1:], carried[:, :, -1:], coast[:, :, :1]
        anchor1 = w1 = initial + keep * (w1 - initial) + carry * z1 + (k * to_w).mT @ delta_hidden
        anchor2 = w2 = keep * w2 + carry * z2 + (delta_y * to_w).mT @ active
        z1 = coast * z1 + (k * to_z).mT @ delta_hidden
        z2 = coast * z2 + (delta_y * to_z).mT @ active
    output = torch.cat(outputs, 2).transpose(1, 2)
    return output, torch.stack([w1, w2], 2), torch.stack([z1, z2], 2)
