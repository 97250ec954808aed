"""Titans' "memory as a gate" (Behrouz et al., arXiv 2501.00663), without its persistent tokens."""

from typing import NamedTuple

from torch import Tensor

from proteus.config import ProteusConfig
from proteus.layers.attention import AttentionState, WindowAttention
from proteus.layers.mixer import Tokens
from proteus.layers.parts import RMSNorm
from proteus.layers.recurrent import RecurrentState
from proteus.layers.rules import TitansMixer
from proteus.schema.model import TITANS_CHUNK, TITANS_HIDDEN_RATIO


class MAGState(NamedTuple):
    memory: RecurrentState
    window: AttentionState


class TitansMAGMixer(TitansMixer):
    """y = o_proj(norm(window attention) * sigmoid(norm(memory))), head by head."""

    def __init__(
        self,
        config: ProteusConfig,
        chunk: int = TITANS_CHUNK,
        hidden_ratio: int = TITANS_HIDDEN_RATIO,
    ) -> None:
        super().__init__(config, chunk, hidden_ratio)
        self.attention = WindowAttention(config)
        self.attention_norm = RMSNorm(config.head_dim, config.rms_norm_eps)
        del self.gate_proj, self.attention.o_proj  # the branches share one gate and one projection

    def forward(self, x: Tensor, tokens: Tokens, state: MAGState | None) -> tuple[Tensor, MAGState]:
        memory, window = state or (None, None)
        recalled, memory = self.read(x, tokens, memory)
        attended, window = self.attention.read(x, tokens, window)
        y = self.attention_norm(attended) * recalled.sigmoid()
        return self.o_proj(y.flatten(2)), MAGState(memory, window)

    def mixing_flops(self, context: int) -> float:
        return super().mixing_flops(context) + self.attention.mixing_flops(context)
