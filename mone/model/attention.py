"""A frozen attention module that can also attend to memory entries."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mone.model.adapters import Adapters

QUERIES_AT_ONCE = 64


class Attachment(NamedTuple):
    """What one layer uses in one forward pass."""

    adapters: Adapters
    read: Callable[..., Tensor] | None  # `LayerMemory.read`, with its weights
    entries: Adapters | None = None  # for the memory entries' k and v, if they have their own
    earlier_entries: bool = True
    noted: dict[str, Tensor] | None = None  # receives the normed input, k and v, for writing


class MemoryAttention(nn.Module):
    """Replaces a layer's `self_attn`. With nothing attached, its output is bit-identical.

    A forward pass brings its attachments as the keyword `attachments`, by layer index, and
    for `memory.key_lags` the keyword `words`. A caller of one layer may give that layer's own
    `attachment` instead: compiled code that looks up its index cannot serve the other layers.
    """

    def __init__(self, frozen: Any) -> None:
        super().__init__()
        self.frozen = frozen

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        attachments: dict[int, Attachment] | None = None,
        words: Tensor | None = None,
        attachment: Attachment | None = None,
        **kwargs: Any,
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
        adapters, read, entries, earlier_entries, noted = attachment
        q, k, v = (adapters(frozen, name, hidden_states) for name in ("q_proj", "k_proj", "v_proj"))
        if noted is not None:
            noted.update(x=hidden_states, k=k, v=v)
        if read is not None:
            recalled = read(q, words, hidden_states, position_embeddings).to(hidden_states.dtype)
            # A memory entry has its token's position and mask, so it is cached as extra heads.
            k, v = (
                torch.cat([own, (entries or adapters)(frozen, name, recalled)], -1)
                for name, own in (("k_proj", k), ("v_proj", v))
            )
        q = rotate(self.heads(q, "q_norm"), *position_embeddings)
        k, v = rotate(self.heads(k, "k_norm"), *position_embeddings), self.heads(v)
        if cache is not None:
            k, v = cache.update(k, v, frozen.layer_idx)

        if read is not None:  # each entry goes right after its token
            k, v = (x.unflatten(1, (2, -1)).movedim(1, 3).flatten(2, 3) for x in (k, v))
        if read is None or earlier_entries:
            mixed = _attend(q, k, v, attention_mask, 1 if read is None else 2, frozen.scaling)
        else:
            mixed = _attend_to_own_entry(q, k, v, attention_mask, frozen.scaling)
        return adapters(frozen, "o_proj", mixed.transpose(1, 2).flatten(2)), None

    def heads(self, x: Tensor, norm: str = "") -> Tensor:
        """[B, T, H * K] -> [B, H, T, K], through the norm of that name if the model has one."""
        x = x.unflatten(-1, (-1, self.frozen.head_dim))
        return getattr(self.frozen, norm, nn.Identity())(x).transpose(1, 2)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, per_token: int, scale: float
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
    size, end, blocks = QUERIES_AT_ONCE if q.is_cpu else length, (tokens - length) * per_token, []
    for queries, rows in zip(
        q.split(size, 2), causal.repeat_interleave(per_token, 1).split(size), strict=True
    ):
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
