"""Transformer++'s softmax attention with rotary positions, over all tokens or over a window."""

import operator
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError, first_line
from proteus.config import ATTENTIONS, ProteusConfig
from proteus.layers.mixer import Mixer, Tokens
from proteus.layers.parts import Projection, at_least_float32
from proteus.ops.kernels import FUSED
from proteus.schema import model as schema

PIECE = 512  # the queries that a window takes at once, against PIECE + window keys


class AttentionState(NamedTuple):
    keys: Tensor  # [B, S, H, K], rotated
    values: Tensor  # [B, S, H, K]
    real: Tensor  # bool [B, S]


class Attention(Mixer):
    window: int | None = None

    def __init__(self, config: ProteusConfig, rope_theta: float = schema.ROPE_THETA) -> None:
        super().__init__()
        schema.Attention.check_values("model.", rope_theta=rope_theta)
        if config.head_dim % 2:
            raise UserError(
                f"Rotary positions need heads of an even width, not {config.head_dim}.",
                "Change model.head_dim, model.hidden_size or model.num_heads.",
            )
        if config.kernel in FUSED and set(config.mixers) <= ATTENTIONS:  # else it is a memory's
            raise UserError(
                f"kernel={config.kernel} is not available for attention.", "Use kernel=auto."
            )
        self.config, self.rope_theta = config, rope_theta
        self.width = config.num_heads * config.head_dim
        self.qkv_proj = Projection(config, config.hidden_size, 3 * self.width)
        self.o_proj = Projection(config, self.width, config.hidden_size, to_residual=True)

    def forward(
        self, x: Tensor, tokens: Tokens, state: AttentionState | None
    ) -> tuple[Tensor, AttentionState]:
        y, state = self.read(x, tokens, state)
        return self.o_proj(y.flatten(2)), state

    def read(
        self, x: Tensor, tokens: Tokens, state: AttentionState | None
    ) -> tuple[Tensor, AttentionState]:
        """Return each head's output, [B, T, H, K]."""
        qk, v = self.qkv_proj(x).unflatten(-1, (3, self.config.num_heads, -1)).split([2, 1], 2)
        q, k = self._rotate(qk, tokens.position).unbind(2)
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if tokens.real is None else tokens.real
        return self._extend(state, q, AttentionState(k, v.squeeze(2), real), tokens.real is None)

    def mixing_flops(self, context: int) -> float:
        """Two products with half of the context, on average."""
        return 2 * context * self.width

    def _extend(
        self, state: AttentionState | None, q: Tensor, new: AttentionState, all_real: bool
    ) -> tuple[Tensor, AttentionState]:
        """Add the `new` tokens to the state, and answer their queries."""
        is_plain = state is None and all_real
        if state is not None:
            new = AttentionState(*(torch.cat(pair, 1) for pair in zip(state, new, strict=True)))
        # SDPA's own causal mask aligns top-left, which is wrong after a cache.
        mask = None if is_plain and self._sees_all(q.shape[1]) else self._mask(new.real, q.shape[1])
        return self._attend(q, new.keys, new.values, mask), new

    def _sees_all(self, length: int) -> bool:
        return self.window is None or length <= self.window

    def _mask(self, real: Tensor, queries: int) -> Tensor:
        """Return what the last `queries` tokens see: real [B, S] -> bool [B, 1, queries, S]."""
        key = torch.arange(real.shape[1], device=real.device)
        query = key[-queries:, None]
        seen = (key <= query) & real[:, None]
        if self.window is not None:
            count = real.cumsum(1)  # padding takes no place in a window
            seen = seen & (count[:, None] > count[:, -queries:, None] - self.window)
        # Padding sees itself, so that no row of the softmax is empty.
        return (seen | (key == query))[:, None]

    def _rotate(self, qk: Tensor, position: Tensor) -> Tensor:
        """qk [B, T, 2, H, K], position [B or 1, T]."""
        first, second = at_least_float32(qk).chunk(2, -1)
        half = first.shape[-1]
        share = torch.arange(half, dtype=first.dtype, device=qk.device) / half
        angle = (position - 1)[..., None, None, None] * self.rope_theta**-share
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qk.dtype)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """All [B, T, H, K]. With no mask, plain causal attention."""
        suits_flash = mask is None and q.is_cuda and q.dtype.itemsize == 2
        if (
            suits_flash
            and self.config.kernel == "auto"
            and _has_flash(q.device, q.dtype, operator.index(q.shape[-1]))
        ):
            from flash_attn import flash_attn_func

            return flash_attn_func(q, k, v, causal=True)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)


class WindowAttention(Attention):
    """A token sees itself and the `window - 1` before it, and the state keeps no more."""

    window: int

    def __init__(self, config: ProteusConfig, rope_theta: float = schema.ROPE_THETA) -> None:
        super().__init__(config, rope_theta)
        # Kept in the config, so that a saved model's window is independent of its context.
        usual = max(1, config.max_position_embeddings // 4)
        self.window = config.attention_window = config.attention_window or usual

    def mixing_flops(self, context: int) -> float:
        """Two products with the window, which the first tokens do not fill."""
        seen = min(self.window, context)
        return 4 * self.width * (seen - seen**2 / (2 * context))

    def _extend(
        self, state: AttentionState | None, q: Tensor, new: AttentionState, all_real: bool
    ) -> tuple[Tensor, AttentionState]:
        """A piece at a time, so that time and memory are linear in the length."""
        size, outputs = q.shape[1] if self._sees_all(q.shape[1]) else PIECE, []
        for queries, *piece in zip(*(x.split(size, 1) for x in (q, *new)), strict=True):
            output, state = super()._extend(state, queries, AttentionState(*piece), all_real)
            outputs.append(output)
            state = self._trimmed(state)
        assert state is not None
        return torch.cat(outputs, 1), state

    def _trimmed(self, state: AttentionState) -> AttentionState:
        """Keep each row's last real tokens, wherever its padding stands."""
        if (surplus := state.real.shape[1] - (self.window - 1)) <= 0:
            return state
        kept = state.real.int().argsort(dim=1, stable=True)[:, surplus:]
        keys, values = (x.take_along_dim(kept[..., None, None], 1) for x in state[:2])
        return AttentionState(keys, values, state.real.gather(1, kept))


@torch.compiler.assume_constant_result  # so the check runs while tracing, and breaks no graph
def _has_flash(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    return flash_attention(device, dtype, dim) is not None


@cache
def flash_attention(
    device: torch.device, dtype: torch.dtype, dim: int
) -> Callable[..., Tensor] | None:
    """Return flash-attn's function, if it is installed and agrees with SDPA on a small case."""
    if find_spec("flash_attn") is None:
        return None
    q, k, v = torch.randn(3, 1, 80, 2, dim, generator=torch.Generator().manual_seed(0)).to(
        device, dtype
    )
    expected = F.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
    )
    try:
        from flash_attn import flash_attn_func

        torch.testing.assert_close(
            flash_attn_func(q, k, v, causal=True), expected.transpose(1, 2), atol=0.05, rtol=0
        )
    except Exception as error:  # an import, a driver or a wrong result
        warnings.warn(f"SDPA takes the place of flash-attn: {first_line(error)}.", stacklevel=1)
        return None
    return flash_attn_func
