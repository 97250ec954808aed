"""Comba (Hu et al., arXiv 2506.02475): a decaying delta rule with its own feedback key."""

from torch import Tensor

from proteus.ops import fla
from proteus.ops.draw import Draw
from proteus.ops.layout import PLAIN, BlockLayout
from proteus.ops.matrix import chunked_delta, mask_keys, outer, read, update
from proteus.ops.matrix_fused import FusedMatrixRule


class Comba(FusedMatrixRule):
    fla_kernel = staticmethod(fla.comba)

    def step(
        self,
        state: Tensor,
        mask: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        p: Tensor,
        log_decay: Tensor,
        beta: Tensor,
    ) -> tuple[Tensor, Tensor]:
        error = v - read(state, mask, p)
        state = update(state, mask, log_decay, outer(k, beta[..., None] * error))
        return read(state, mask, q), state

    def chunked(
        self, state: Tensor, mask: Tensor | None, k: Tensor, **inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        return chunked_delta(state, k=mask_keys(k, mask), **inputs)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        inputs = draw.qkv()
        p = inputs["k"] * draw.gate()[..., None]
        return inputs | {"p": p, "log_decay": draw.gate(3).log(), "beta": draw.gate()}, {}


def comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    state: Tensor | None = None,
    kernel: str = "auto",
    layout: BlockLayout = PLAIN,
) -> tuple[Tensor, Tensor]:
    """S = a S + beta k (v - Sᵀp)ᵀ and y = Sᵀq, on the open rows of the state S [B, H, K, V]."""
    return Comba()(mask, state, kernel, layout, q=q, k=k, v=v, p=p, log_decay=log_decay, beta=beta)
