"""A frozen attention module that can also attend to memory entries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mone.memory import Adapters


class Attachment(NamedTuple):
    """What one layer uses in one forward pass."""

    adapters: Adapters
    read: Callable[..., Tensor] | None  # `LayerMemory.read`, with its weights


class MemoryAttention(nn.Module):
    """Stands in for a layer's `self_attn`. With nothing attached it is that module, bit for bit.

    A forward pass brings its attachments as the keyword `attachments`, by layer index, and
    for `memory.key_lags` the keyword `words`.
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
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        frozen = self.frozen
        if not attachments:
            return frozen(
                hidden_states=hidden_states,
                position_embeddings=position_embeddings,
                attention_mask=attention_mask,
                cache=cache,
                **kwargs,
            )
        adapters, read = attachments[frozen.layer_idx]
        q = adapters(frozen, "q_proj", hidden_states)
        # A memory entry has its token's position and visibility, so it travels as further heads.
        sources = [hidden_states]
        if read is not None:
            sources.append(read(q, words).to(hidden_states.dtype))
        k, v = (
            torch.cat([adapters(frozen, name, x) for x in sources], -1)
            for name in ("k_proj", "v_proj")
        )
        q = _rotate(self._heads(q, "q_norm"), *position_embeddings)
        k, v = _rotate(self._heads(k, "k_norm"), *position_embeddings), self._heads(v)
        if cache is not None:
            k, v = cache.update(k, v, frozen.layer_idx)

        mask, length = attention_mask, q.shape[2]
        if mask is None and (read is not None or k.shape[2] > length):
            # SDPA's own causal mask aligns top-left, which is wrong with further keys.
            mask = q.new_ones(length, k.shape[2], dtype=torch.bool).tril(k.shape[2] - length)
        if read is not None and mask is not None:
            k, v, mask = torch.cat(k.chunk(2, 1), 2), torch.cat(v.chunk(2, 1), 2), mask.tile(2)
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=frozen.scaling, enable_gqa=True
        )
        return adapters(frozen, "o_proj", mixed.transpose(1, 2).flatten(2)), None

    def _heads(self, x: Tensor, norm: str = "") -> Tensor:
        """[B, T, H * K] -> [B, H, T, K], through the norm of that name if the model has one."""
        x = x.unflatten(-1, (-1, self.frozen.head_dim))
        return getattr(self.frozen, norm, nn.Identity())(x).transpose(1, 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)
