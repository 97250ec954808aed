"""RetNet's retention (Sun et al., arXiv 2307.08621): linear attention that decays."""

from torch import Tensor

from proteus.ops import fla
from proteus.ops.draw import Draw
from proteus.ops.layout import PLAIN, BlockLayout
from proteus.ops.matrix import chunked_sum, mask_keys, outer, read, update
from proteus.ops.matrix_fused import FusedMatrixRule


class RetNet(FusedMatrixRule):
    fla_kernel = staticmethod(fla.retnet)

    def step(
        self, state: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = update(state, mask, log_decay, outer(k, v))
        return read(state, mask, q), state

    def chunked(
        self, state: Tensor, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor
    ) -> tuple[Tensor, Tensor]:
        return chunked_sum(state, q, [(mask_keys(k, mask), v)], log_decay)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return draw.qkv() | {"log_decay": draw.gate(3).log()}, {}


def retnet(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    mask: Tensor | None = None,
    state: Tensor | None = None,
    kernel: str = "auto",
    layout: BlockLayout = PLAIN,
) -> tuple[Tensor, Tensor]:
    """S = a S + k vᵀ and y = Sᵀq, on the open rows of the state S [B, H, K, V]."""
    return RetNet()(mask, state, kernel, layout, q=q, k=k, v=v, log_decay=log_decay)
