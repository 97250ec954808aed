"""A memory rule that lives outside the package: gated linear attention with a write gate.

    S = a S + beta k vᵀ,   y = Sᵀq

docs/extending.md walks through it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus import ProteusConfig
from proteus.layers import Gate, RecurrentMixer
from proteus.ops import Draw, MatrixRule
from proteus.ops.matrix import chunked_sum, mask_keys


class GLA(MatrixRule):
    def step(
        self,
        state: Tensor,  # [B, H, K, V]
        mask: Tensor,  # bool [B or 1, K]
        q: Tensor,  # [B, H, K]
        k: Tensor,  # [B, H, K]
        v: Tensor,  # [B, H, V]
        log_decay: Tensor,  # [B, H]
        beta: Tensor,  # [B, H]
    ) -> tuple[Tensor, Tensor]:
        write = torch.einsum("bh,bhk,bhv->bhkv", beta, k, v)
        written = log_decay.exp()[..., None, None] * state + write
        state = torch.where(mask[:, None, :, None], written, state)
        return torch.einsum("bhk,bhkv->bhv", q * mask[:, None], state), state

    def chunked(
        self,
        state: Tensor,
        mask: Tensor | None,  # bool [B or 1, T, K]
        q: Tensor,  # [B, T, H, K], and so on
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
    ) -> tuple[Tensor, Tensor]:
        # Locked rows are zero, so masking the written keys is all that Proteus needs.
        return chunked_sum(state, q, [(mask_keys(k, mask), beta[..., None] * v)], log_decay)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return draw.qkv() | {"log_decay": draw.gate(3).log(), "beta": draw.gate()}, {}


class GLAMixer(RecurrentMixer):
    def __init__(self, config: ProteusConfig, decay_start: float = 4.0) -> None:
        super().__init__(config)
        self.decay, self.beta = Gate(config, decay_start), Gate(config)

    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        log_decay, beta = F.logsigmoid(self.decay(x)), self.beta(x).sigmoid()
        return GLA()(q=q, k=k, v=v, log_decay=log_decay, beta=beta, **run)
