"""Kimi Delta Attention (arXiv 2510.26692): gated DeltaNet with a decay for each key coordinate."""

from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from proteus.ops import fla
from proteus.ops.chunks import join_chunks, split_chunks
from proteus.ops.cpp import step
from proteus.ops.draw import Draw
from proteus.ops.layout import PLAIN, BlockLayout
from proteus.ops.matrix import UnitLowerInverse, carry_delta, chunk_size, mask_keys, outer, read
from proteus.ops.matrix_fused import FlaMatrixRule


class KDA(FlaMatrixRule):
    gates = ("beta",)
    has_cpp_step = True
    fla_kernel = staticmethod(fla.gated_delta)

    def step(
        self,
        state: Tensor,
        mask: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
    ) -> tuple[Tensor, Tensor]:
        decayed = log_decay.exp()[..., None] * state
        error = v - read(decayed, mask, k)
        written = decayed + outer(k, beta[..., None] * error)
        state = torch.where(mask[:, None, :, None], written, state)
        return read(state, mask, q), state

    def chunked(
        self,
        state: Tensor,
        mask: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """As in `chunked_delta`, but the decay lies inside the products with the keys."""
        batch, length = q.shape[:2]
        size = 1 << (chunk_size(q) - 1).bit_length()  # a power of two
        k, beta = mask_keys(k, mask), beta[..., None]
        q, p, k, v, decay = (split_chunks(x, size) for x in (q, beta * k, k, beta * v, log_decay))
        products, readers, keys_at_end, kept = _decayed_products(
            torch.stack([q, p], -2), k, decay.exp()
        )
        (within, lower), (q, p) = products.unbind(-2), readers.unbind(-2)
        solve = UnitLowerInverse.apply(lower)
        starts, corrections, state = carry_delta(
            state, kept[..., None], solve @ v, solve @ p, keys_at_end.mT
        )
        return join_chunks(within @ corrections + q @ starts, batch, length), state

    def cpp_step(self, state: Tensor, mask: Tensor | None, **inputs: Any) -> tuple[Tensor, Tensor]:
        return step.matrix(
            state, mask, p=inputs["k"], decays_error=True, decays_keys=True, **inputs
        )

    def check(self, inputs: dict[str, Tensor], state: Tensor | None) -> None:
        if (given := inputs["log_decay"].shape) != inputs["k"].shape:
            raise UserError(
                f"The shapes disagree: log_decay {list(given)}, k {list(inputs['k'].shape)}.",
                "KDA has a decay for each coordinate of a key: [B, T, H, K].",
            )
        super().check(inputs, state)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        log_decay = (draw.vectors() + 3).sigmoid().log()
        return draw.qkv() | {"log_decay": log_decay, "beta": draw.gate()}, {}


def _decayed_products(
    readers: Tensor, keys: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Multiply each token's readers with each key so far, decayed from that key's step on.

    Dividing the keys by the cumulative decay would overflow. So spans of 1, 2, 4, ... tokens are
    joined in pairs. The earlier span's keys and the later span's readers are both decayed to the
    point between them, and no factor is ever above 1.

    Args:
        readers: [..., C, R, K], where C is a power of two.
        keys, decay: [..., C, K].

    Returns:
        The products [..., C, R, C], which are zero for later keys; the readers decayed from the
        chunk's start; the keys decayed to its end; and its whole decay [..., K].
    """
    # All get the axes [..., span, token, R or 1, K or token].
    readers, keys, decay = (
        readers.unsqueeze(-3),
        keys[..., None, None, :],
        decay[..., None, None, :],
    )
    products = (readers * keys).sum(-1, keepdim=True)
    readers = readers * decay
    while decay.shape[-4] > 1:
        early_products, late_products = _pairs(products)
        early_readers, late_readers = _pairs(readers)
        early_keys, late_keys = _pairs(keys)
        early_decay, late_decay = _pairs(decay)
        across = (late_readers.flatten(-3, -2) @ early_keys.squeeze(-2).mT).view_as(late_products)
        early_rows = torch.cat([early_products, torch.zeros_like(across)], -1)
        products = torch.cat([early_rows, torch.cat([across, late_products], -1)], -3)
        readers = torch.cat([early_readers, late_readers * early_decay], -3)
        keys = torch.cat([early_keys * late_decay, late_keys], -3)
        decay = early_decay * late_decay
    return products.squeeze(-4), readers.squeeze(-4), keys.flatten(-4, -2), decay.flatten(-4)


def _pairs(spans: Tensor) -> tuple[Tensor, ...]:
    return spans.unflatten(-4, (-1, 2)).unbind(-4)


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    state: Tensor | None = None,
    kernel: str = "auto",
    layout: BlockLayout = PLAIN,
) -> tuple[Tensor, Tensor]:
    """S = A S + beta k (v - (A S)ᵀk)ᵀ and y = Sᵀq, on the open rows of the state S [B, H, K, V].

    A is diagonal: `log_decay` is [B, T, H, K].
    """
    return KDA()(mask, state, kernel, layout, q=q, k=k, v=v, log_decay=log_decay, beta=beta)
