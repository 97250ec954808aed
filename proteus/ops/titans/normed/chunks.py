"""Titans, a chunk at a time, without materializing per-token weights.

From weights W and velocity Z, with every gradient u taken at one anchor,

    W[t] = kept[t] W + carried[t] Z + Σ_s steps[t, s] u[s]

and each u[s] is an outer product, so both layers are read with attention-like products.

A chunk is cut into pieces where units open inside it. Each piece then runs unmasked on the units
that are open, and locked units cost nothing.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from proteus.ops.chunks import decay_between, decay_from_start, join_chunks, split_chunks
from proteus.ops.titans.normed.piece import NORM_EPS, Piece

# The backward pass needs every piece's state. Past this many elements (256 MB in float32), only
# a span of that size is held at a time, and recomputed.
STATE_BUDGET = 2**26


class Cut(NamedTuple):
    begin: int
    end: int
    width: int  # how many units are open
    ends_chunk: bool


def plan_cuts(openings: list[int], length: int, offset: int, chunk: int) -> list[Cut]:
    """Cut `length` tokens at chunk boundaries and at the tokens where units open."""
    edges = sorted({0, length, *range(-offset % chunk, length, chunk), *openings})
    widths = torch.searchsorted(torch.tensor(openings), torch.tensor(edges), right=True).tolist()
    return [
        Cut(begin, end, width, (offset + end) % chunk == 0)
        for (begin, end), width in zip(pairwise(edges), widths, strict=False)
    ]


def run_cuts(
    weights: Tensor,
    velocity: Tensor,
    anchor: Tensor | None,
    cuts: list[Cut],
    inputs: dict[str, Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the output, weights, velocity and anchor after `cuts`.

    Units must be in the order in which they open. An anchor of None stands for the weights.
    """
    per_span = max(8, STATE_BUDGET // (2 * weights.numel()))
    spans = [cuts[i : i + per_span] for i in range(0, len(cuts), per_span)]
    sizes = [span[-1].end - span[0].begin for span in spans]
    outputs = []
    for span, *tensors in zip(spans, *(x.split(sizes, 1) for x in inputs.values()), strict=True):
        arguments = (weights, velocity, anchor, span, dict(zip(inputs, tensors, strict=True)))
        if len(spans) > 1 and torch.is_grad_enabled():
            output, weights, velocity, anchor = checkpoint(
                _run_span, *arguments, use_reentrant=False, preserve_rng_state=False
            )
        else:
            output, weights, velocity, anchor = _run_span(*arguments)
        outputs.append(output)
    return torch.cat(outputs, 1), weights, velocity, anchor


def _run_span(
    weights: Tensor,
    velocity: Tensor,
    anchor: Tensor | None,
    cuts: list[Cut],
    inputs: dict[str, Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    batch, key_dim = len(weights), weights.shape[-2]
    lengths = torch.tensor([cut.end - cut.begin for cut in cuts], device=weights.device)
    size = max(cut.end - cut.begin for cut in cuts)
    live = torch.arange(size, device=weights.device) < lengths[:, None]  # [N, C]
    slots = None if inputs["q"].shape[1] == live.numel() else live.flatten().nonzero()[:, 0]

    def pieces(name: str, fill: float = 0.0) -> Tensor:
        x = inputs[name]
        if slots is not None:
            x = x.new_full((batch, live.numel(), *x.shape[2:]), fill).index_copy(1, slots, x)
        return split_chunks(x, size)

    q, k = pieces("q"), pieces("k")
    from_start, steps, to_end, carry = _coefficients(
        pieces("rate"), pieces("momentum", 1.0), pieces("log_decay"), live
    )
    per_piece = (
        *(k, k - pieces("v"), _scaled_pair(q, from_start), _scaled_pair(k, to_end)),
        *(steps * (q @ k.mT), to_end, carry),
    )

    whole = torch.cat([weights, velocity], -2).flatten(0, 1).unbind(1)  # 2 x [BH, 2K, D]
    whole_anchor = (
        [x[:, :key_dim] for x in whole] if anchor is None else anchor.flatten(0, 1).unbind(1)
    )
    # The loop carries only the open units, and appends more as they open.
    widths = sorted({0, *(cut.width for cut in cuts)})
    blocks = [b - a for a, b in pairwise([*widths, weights.shape[-1]])]
    waiting = list(zip(*(x.split([0, *blocks], -1) for x in (*whole, *whole_anchor)), strict=True))
    state, held = waiting[0][:2], None if anchor is None else waiting[0][2:]
    opened, reads = 0, []
    for cut, *tensors in zip(cuts, *per_piece, strict=True):
        if cut.width > widths[opened]:
            opened += 1
            state = _widen(state, waiting[opened][:2])
            held = held and _widen(held, waiting[opened][2:])
        *updated, read, overlap, delta_y = Piece.apply(*state, *(held or (None, None)), *tensors)
        held = None if cut.ends_chunk else held or tuple(x[:, :key_dim] for x in state)
        state = tuple(updated)
        reads.append((read, overlap, delta_y))

    read, overlap, delta_y = (torch.stack(part) for part in zip(*reads, strict=True))
    y = (read.unflatten(-1, (2, -1)) * from_start[..., None]).sum(-2) + (steps * overlap) @ delta_y
    y = y * (y.square().mean(-1, keepdim=True) + NORM_EPS).rsqrt()
    output = join_chunks(q + y, batch, live.numel())

    final = torch.stack(_widen(state, waiting[-1][:2]), 1).unflatten(0, (batch, -1))
    anchor = (
        None if held is None else torch.stack(_widen(held, waiting[-1][2:]), 1).view(weights.shape)
    )
    weights, velocity = final.split(key_dim, -2)
    return output if slots is None else output[:, slots], weights, velocity, anchor


def _coefficients(
    rate: Tensor, momentum: Tensor, log_decay: Tensor, live: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Unroll both recurrences for gates [N, BH, C], where `live` [N, C] is false on padding.

    Returns:
        from_start [N, BH, C, 2]: `kept` and `carried`.
        steps [N, BH, C, C].
        to_end [N, BH, C, 2]: each gradient's coefficient in the piece's last W and last Z.
        carry [N, BH, 2, 2]: the same for the piece's first W and Z.
    """
    # Products rather than logs, since the momentum may be zero.
    earlier = torch.ones(2 * live.shape[-1:], dtype=torch.bool, device=live.device).tril(-1)
    in_velocity = torch.where(earlier, momentum[..., None], 1.0).cumprod(-2).tril()
    in_velocity = in_velocity * -rate[..., None, :]
    coasted = momentum.cumprod(-1)
    between = decay_between(log_decay) * live[:, None, None]
    steps, carried = between @ in_velocity, (between * coasted[..., None, :]).sum(-1)
    from_start = torch.stack([decay_from_start(log_decay), carried], -1)
    to_end = torch.stack([steps[..., -1, :], in_velocity[..., -1, :]], -1)
    carry = torch.stack([from_start[..., -1, :], F.pad(coasted[..., -1:], (1, 0))], -2)
    return from_start, steps, to_end, carry


def _scaled_pair(x: Tensor, scales: Tensor) -> Tensor:
    """[..., K], [..., 2] -> [..., 2K]."""
    return (scales[..., None] * x[..., None, :]).flatten(-2)


def _widen(layers: tuple[Tensor, ...], units: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(torch.cat(pair, -1) for pair in zip(layers, units, strict=True))
