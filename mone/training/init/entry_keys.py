"""The keys that a memory's entries start with.

A key of zero is not neutral: its logit of 0 is near the log-sum-exp of many heads, so a segment's
entries would take most of their attention. The quiet key leaves a token's own entry a small share,
from which training can raise it, and the entries of earlier tokens next to none. The loud key gives
the own entry as much as rotary positions can.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.attention import MemoryAttention, Rotary, rotate
from mone.training.init.layers import Layer

TOKENS, QUERIES, DISTANCES, ITERATIONS = 2048, 256, 512, 60
OWN_MARGIN = 3.0  # of its own entry's logit, below the log-sum-exp of the ordinary ones
# What missing that margin by 1, and a key of size 1, cost in attention lost to earlier entries.
OWN_WEIGHT, SIZE_WEIGHT = 2e-3, 5e-4
LOUD_WEIGHT = 0.1  # for an own entry that rivals the ordinary ones
# A text's first token becomes the attention sink, unless an early layer's entry disturbs it.
FIRST_WEIGHT = 1.0
# A read is normalized, so the more it recalls, the less is left of its constant and of this key.
STRENGTHS = (0.3, 1.0)
LOUD_QUESTIONS, LOUD_REACH, LOUD_STEPS, LOUD_STEP = 128, 32, 150, 0.025


def quiet_key(layer: Layer, margin: float = OWN_MARGIN) -> Tensor:
    """Return the output of the k projection that best does so, for typical queries."""
    _, memory, attention, (text, rotary, frequencies, firsts) = layer
    reach = memory.settings.segment
    queries, totals = _typical_queries(attention, text, rotary)
    first_queries, first_totals = _queries_at(attention, firsts, rotary, torch.zeros(1).long())
    strengths = torch.tensor(STRENGTHS).view(-1, 1, 1)
    distances = torch.linspace(1, reach, min(reach, DISTANCES)).round()
    key = torch.zeros(len(queries), 1, 1, queries.shape[-1], requires_grad=True)
    optimizer = torch.optim.LBFGS([key], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def cost() -> Tensor:
        optimizer.zero_grad()
        earlier = _logits(queries, key, distances, frequencies).logsumexp(-1) - totals
        own = (queries * key[:, 0]).sum(-1) - totals
        total = F.softplus(earlier).mean() + OWN_WEIGHT * (own + margin).square().mean()
        total = total + SIZE_WEIGHT * (key * queries.std()).square().mean()
        total = total + LOUD_WEIGHT * (own + 1).relu().square().mean()
        first = strengths * (first_queries * key[:, 0]).sum(-1) - first_totals
        total = total + FIRST_WEIGHT * (first + OWN_MARGIN).relu().square().mean()
        total.backward()
        return total.detach()

    optimizer.step(cost)
    return _before_norm(attention, key.detach())


def loud_key(layer: Layer, x: Tensor, is_loud: Tensor, rotary: Rotary) -> Tensor:
    """Like `quiet_key`, for the tokens of x [B, T, hidden] that are marked in `is_loud` [B, T]."""
    attention, frequencies = layer.attention, layer.seen.frequencies
    rows = is_loud.any(1).nonzero()[:LOUD_QUESTIONS, 0]
    x, is_loud = x[rows], is_loud[rows]
    queries, totals = _queries_at(attention, x, rotary, torch.arange(x.shape[1]))
    heads_per_key = queries.shape[1] // is_loud.numel()
    marked = is_loud[:, None].expand(-1, heads_per_key, -1).flatten()
    queries, totals = queries[:, marked], totals[:, marked]
    key = torch.zeros(len(queries), 1, 1, queries.shape[-1], requires_grad=True)
    optimizer = torch.optim.Adam([key], LOUD_STEP / float(queries.std()))
    for step in range(LOUD_STEPS):
        with torch.enable_grad():
            entries = _logits(queries, key, torch.arange(LOUD_REACH), frequencies)
            shares = torch.cat([entries, totals[..., None]], -1).softmax(-1)
            own, earlier = shares[..., 0], shares[..., 1:-1].sum(-1)
            # The likelihood finds a start. The shares then give up the heads that cannot be won.
            is_start = step < LOUD_STEPS // 3
            cost = -(own + 1e-9).log() if is_start else earlier - own
            cost.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return _before_norm(attention, key.detach())


def _logits(queries: Tensor, key: Tensor, distances: Tensor, frequencies: Tensor) -> Tensor:
    """Return [groups, N, distances], for entries with `key` [groups, 1, 1, K] that far back."""
    angles = distances[:, None] * frequencies.tile(2)  # [distances, K]
    return queries @ rotate(key, angles.cos()[None], -angles.sin()[None])[:, 0].mT


def _before_norm(attention: MemoryAttention, key: Tensor) -> Tensor:
    if norm := getattr(attention.frozen, "k_norm", None):  # which keeps the direction alone
        key = key * norm.weight / (norm.weight.square() + 1e-3 * norm.weight.square().mean())
    return key.flatten()


def _typical_queries(
    attention: MemoryAttention, text: Tensor, rotary: Rotary
) -> tuple[Tensor, Tensor]:
    length = text.shape[1]
    x = text[: max(1, TOKENS // length)]
    # More of the early positions, where the attention sink and a question stand.
    places = (length * torch.linspace(0, 1, QUERIES // len(x)) ** 2).long().clamp(max=length - 1)
    return _queries_at(attention, x, rotary, places)


def _queries_at(
    attention: MemoryAttention, x: Tensor, rotary: Rotary, places: Tensor
) -> tuple[Tensor, Tensor]:
    """Return scaled queries by key head [groups, N, K], and their logits' log-sum-exp."""
    frozen, length = attention.frozen, x.shape[1]
    cos, sin = (each[:, :length] for each in rotary)
    q = attention.heads(frozen.q_proj(x), "q_norm") * frozen.scaling
    k = rotate(attention.heads(frozen.k_proj(x), "k_norm"), cos, sin)
    grouped = (k.shape[1], -1)
    logits = rotate(q, cos, sin)[:, :, places].unflatten(1, grouped) @ k[:, :, None].mT
    totals = logits.masked_fill(torch.arange(length) > places[:, None], -torch.inf).logsumexp(-1)
    queries = q[:, :, places].unflatten(1, grouped)
    return queries.transpose(0, 1).flatten(1, 3), totals.transpose(0, 1).flatten(1)
