"""A frozen attention module that can also attend to memory entries."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from mone.model.adapters import AdaptedAttention, Adapters, Attention, Projections
from mone.model.kind import AttendedMemory, LayerState
from mone.model.segments import TokenFeatures

QUERIES_AT_ONCE = 64
Rotary = tuple[Tensor, Tensor]  # the backbone's cosines and sines, each [B, T, K]


class Note:
    """Receives an attention's projections, which a write can then reuse."""

    projections: Projections | None = None


class Attachment(NamedTuple):
    """What one layer uses in one forward pass."""

    adapters: Adapters
    memory: AttendedMemory | None = None
    state: LayerState = None  # which `memory` reads
    note: Note | None = None


class MemoryAttention(nn.Module):
    """Replaces a layer's `self_attn`. With nothing attached, its output is bit-identical.

    A forward pass brings its attachments as the keyword `attachments`, by layer index, and
    for `memory.key_lags` the keyword `words`. A caller of one layer may give that layer's own
    `attachment` instead: compiled code that looks up its index cannot serve the other layers.
    """

    def __init__(self, frozen: Attention) -> None:
        super().__init__()
        self.frozen = frozen

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotary,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        attachments: dict[int, Attachment] | None = None,
        words: Tensor | None = None,
        attachment: Attachment | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, None]:
        frozen = self.frozen
        if attachments:
            attachment = attachments[frozen.layer_idx]
        if attachment is None:
            return frozen(
                hidden_states=hidden_states,
                position_embeddings=position_embeddings,
                attention_mask=attention_mask,
                cache=cache,
                **kwargs,
            )
        adapters, memory, state, note = attachment
        attention = AdaptedAttention(frozen, adapters)
        x = hidden_states
        q = attention.project("q_proj", x)
        k = attention.project("k_proj", x)
        v = attention.project("v_proj", x)
        if note is not None:
            note.projections = Projections(x, k, v)
        if memory is not None:
            recalled = memory.recall(state, x, q, TokenFeatures(*position_embeddings, words))
            entry_k, entry_v = memory.entry(recalled.to(x.dtype), attention)
            # A memory entry has its token's position and mask, so it is cached as extra heads.
            k = torch.cat([k, entry_k], -1)
            v = torch.cat([v, entry_v], -1)
        q = rotate(self.heads(q, "q_norm"), *position_embeddings)
        k = rotate(self.heads(k, "k_norm"), *position_embeddings)
        v = self.heads(v)
        if cache is not None:
            k, v = cache.update(k, v, frozen.layer_idx)

        if memory is None:
            mixed = _attend(q, k, v, attention_mask, frozen.scaling, per_token=1)
        else:
            # Each entry goes right after its token.
            k, v = (both.unflatten(1, (2, -1)).movedim(1, 3).flatten(2, 3) for both in (k, v))
            if memory.settings.earlier_entries:
                mixed = _attend(q, k, v, attention_mask, frozen.scaling, per_token=2)
            else:
                mixed = _attend_to_own_entry(q, k, v, attention_mask, frozen.scaling)
        return attention.project("o_proj", mixed.transpose(1, 2).flatten(2)), None

    def heads(self, x: Tensor, norm: str = "") -> Tensor:
        """[B, T, H * K] -> [B, H, T, K], through the norm of that name if the model has one."""
        x = x.unflatten(-1, (-1, self.frozen.head_dim))
        return getattr(self.frozen, norm, nn.Identity())(x).transpose(1, 2)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, per_token: int
) -> Tensor:
    """Attend causally, or under `mask`, to `per_token` keys for each token: all [B, H, T, K]."""
    attend = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    length, tokens = q.shape[2], k.shape[2] // per_token
    if mask is not None:
        return attend(q, k, v, mask.repeat_interleave(per_token, -1))
    if k.shape[2] == length:
        return attend(q, k, v, is_causal=True)
    # SDPA's own causal mask aligns top-left, which is wrong with further keys. Given a mask it
    # skips nothing, so on a CPU each block of queries gets only the keys up to its end.
    causal = q.new_ones(length, tokens, dtype=torch.bool).tril(tokens - length)
    causal = causal.repeat_interleave(per_token, 1)
    size = QUERIES_AT_ONCE if q.is_cpu else length
    end = (tokens - length) * per_token
    blocks = []
    for queries, rows in zip(q.split(size, 2), causal.split(size), strict=True):
        end += len(rows) * per_token
        blocks.append(attend(queries, k[:, :, :end], v[:, :, :end], rows[:, :end]))
    return torch.cat(blocks, 2)


def _attend_to_own_entry(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Like `_attend` with two keys per token, but the second is seen by that token alone."""
    keys = torch.arange(k.shape[2] // 2, device=q.device)
    queries = keys[-q.shape[2] :, None]
    tokens = keys <= queries if mask is None else mask
    if tokens.is_floating_point():
        tokens = tokens == 0
    both = torch.stack([tokens, (keys == queries).expand_as(tokens)], -1).flatten(-2)
    return F.scaled_dot_product_attention(q, k, v, both, scale=scale, enable_gqa=True)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)
