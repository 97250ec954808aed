"""Transformer++'s softmax attention, with rotary positions."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError, first_line
from proteus.config import ProteusConfig
from proteus.layers.mixer import Mixer, Tokens
from proteus.layers.parts import Projection, at_least_float32
from proteus.ops.kernels import FUSED
from proteus.schema import model as schema


class AttentionState(NamedTuple):
    keys: Tensor  # [B, S, H, K], rotated
    values: Tensor  # [B, S, H, K]
    real: Tensor  # bool [B, S]


class Attention(Mixer):
    def __init__(self, config: ProteusConfig, rope_theta: float = 10000.0) -> None:
        super().__init__()
        schema.Attention.check_values("model.", rope_theta=rope_theta)
        if config.head_dim % 2:
            raise UserError(
                f"Rotary positions need heads of an even width, not {config.head_dim}.",
                "Change model.hidden_size or model.num_heads.",
            )
        if config.kernel in FUSED:
            raise UserError(
                f"kernel={config.kernel} is not available for attention.", "Use kernel=auto."
            )
        self.config, self.rope_theta = config, rope_theta
        self.qkv_proj = Projection(config, config.hidden_size, 3 * config.hidden_size)
        self.o_proj = Projection(config, config.hidden_size, config.hidden_size, to_residual=True)

    def forward(
        self, x: Tensor, tokens: Tokens, state: AttentionState | None
    ) -> tuple[Tensor, AttentionState]:
        qk, v = self.qkv_proj(x).unflatten(-1, (3, self.config.num_heads, -1)).split([2, 1], 2)
        q, k = self._rotate(qk, tokens.position).unbind(2)
        v = v.squeeze(2)
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if tokens.real is None else tokens.real
        mask = None
        if state is not None:
            k, v, real = (torch.cat(pair, 1) for pair in zip(state, (k, v, real), strict=True))
        if state is not None or tokens.real is not None:
            # SDPA's own causal mask aligns top-left, which is wrong after a cache.
            key = torch.arange(k.shape[1], device=x.device)
            query = key[-x.shape[1] :, None]
            # Padding sees itself, so that no row of the softmax is empty.
            mask = ((key <= query) & real[:, None, None]) | (key == query)
        return self.o_proj(self._attend(q, k, v, mask).flatten(2)), AttentionState(k, v, real)

    def mixing_flops(self, context: int) -> float:
        """Two products with half of the context, on average."""
        return 2 * context * self.config.hidden_size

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
            and (flash := flash_attention(q.device, q.dtype, q.shape[-1]))
        ):
            return flash(q, k, v, causal=True)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)


@torch.compiler.disable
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
