"""DeltaNet (Yang et al., arXiv 2406.06484) and gated DeltaNet (arXiv 2412.06464)."""

import torch
from torch import Tensor

from proteus.ops import fla
from proteus.ops.cpp.matrix import recur
from proteus.ops.draw import Draw
from proteus.ops.layout import PLAIN, BlockLayout
from proteus.ops.matrix import chunked_delta, mask_keys, outer, read, update
from proteus.ops.matrix_fused import FusedMatrixRule


class GatedDeltaNet(FusedMatrixRule):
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
        error = v - log_decay.exp()[..., None] * read(state, mask, k)
        state = update(state, mask, log_decay, outer(k, beta[..., None] * error))
        return read(state, mask, q), state

    def chunked(
        self, state: Tensor, mask: Tensor | None, k: Tensor, log_decay: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        k = mask_keys(k, mask)
        p = k * log_decay.exp()[..., None]
        return chunked_delta(state, k=k, p=p, log_decay=log_decay, **inputs)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return draw.qkv() | {"log_decay": draw.gate(3).log(), "beta": draw.gate()}, {}


class DeltaNet(FusedMatrixRule):
    def step(
        self, state: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        error = v - read(state, mask, k)
        state = update(state, mask, torch.zeros_like(beta), outer(k, beta[..., None] * error))
        return read(state, mask, q), state

    def chunked(
        self, state: Tensor, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        k = mask_keys(k, mask)
        return chunked_delta(state, q, k, v, k, torch.zeros_like(beta), beta)

    def cpp(
        self, _: torch.dtype, state: Tensor, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        return recur(state, mask, log_decay=torch.zeros_like(inputs["beta"]), **inputs)

    def fla(
        self, dtype: torch.dtype, state: Tensor, mask: Tensor | None, k: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """fla's own `chunk_delta_rule` refuses float32."""
        log_decay = torch.zeros_like(inputs["beta"])
        return GatedDeltaNet().fla(dtype, state, mask, k, log_decay=log_decay, **inputs)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return draw.qkv() | {"beta": draw.gate()}, {}


def gated_deltanet(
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
    """S = a S + beta k (v - a Sᵀk)ᵀ and y = Sᵀq, on the open rows of the state S [B, H, K, V]."""
    return GatedDeltaNet()(
        mask, state, kernel, layout, q=q, k=k, v=v, log_decay=log_decay, beta=beta
    )


def deltanet(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    state: Tensor | None = None,
    kernel: str = "auto",
    layout: BlockLayout = PLAIN,
) -> tuple[Tensor, Tensor]:
    """S = S + beta k (v - Sᵀk)ᵀ and y = Sᵀq, on the open rows of the state S [B, H, K, V]."""
    return DeltaNet()(mask, state, kernel, layout, q=q, k=k, v=v, beta=beta)
