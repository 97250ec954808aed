"""Each built-in rule's gates and learned constants."""

from typing import Any

import torch
from torch import Tensor, nn

from common.base.schedule import Schedule
from common.errors import UserError
from proteus.config import ProteusConfig
from proteus.layers.mixer import Mixer
from proteus.layers.parts import Gate, Projection, gates
from proteus.layers.recurrent import RecurrentMixer
from proteus.ops.comba import Comba
from proteus.ops.deltanet import DeltaNet, GatedDeltaNet
from proteus.ops.kda import KDA
from proteus.ops.kernels import FUSED
from proteus.ops.retnet import RetNet
from proteus.ops.swla import SWLA
from proteus.ops.titans.rule import SoftTitans, Titans
from proteus.ops.titans_v1 import TitansV1
from proteus.schema import model as schema
from proteus.schema.model import SWLA_WINDOW, TITANS_CHUNK, TITANS_HIDDEN_RATIO

# Heads start with memories from about 8 to about 1,100 tokens long.
DECAY_START = (2.0, 7.0)
# A write of Titans stores a few percent of a value. This makes its read about as long as the query
# that the memory adds it to; without it, recall is not learned.
VALUE_GAIN = 16.0


class RetNetMixer(RecurrentMixer):
    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        # RetNet's fixed decay: head h keeps 1 - 2^(-5 - h).
        head = torch.arange(self.config.num_heads, dtype=q.dtype, device=q.device)
        log_decay = torch.log1p(-torch.exp2(-5 - head))
        return RetNet().scheduled(q=q, k=k, v=v, log_decay=log_decay.expand(q.shape[:3]), **run)


class SWLAMixer(RecurrentMixer):
    def __init__(self, config: ProteusConfig, window: int = SWLA_WINDOW) -> None:
        super().__init__(config)
        schema.Swla.check_values("model.", window=window)
        self.decay = Gate(config, DECAY_START)
        self.window = nn.ModuleList(Gate(config) for _ in range(window))
        self.key_lifetime = window - 1

    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        *weights, log_decay = gates(x, [*self.window], [self.decay])
        window = torch.stack(weights, -1)
        return SWLA().scheduled(q=q, k=k, v=v, log_decay=log_decay, window=window, **run)

    def mixing_flops(self, context: int) -> float:
        return super().mixing_flops(context) * (len(self.window) + 1) / 2


class _DeltaMixer(RecurrentMixer):
    """A rule that also reads the memory for its error, and writes that with strength beta."""

    def __init__(self, config: ProteusConfig) -> None:
        super().__init__(config)
        self.beta = Gate(config)

    def mixing_flops(self, context: int) -> float:
        return 1.5 * super().mixing_flops(context)


class DeltaNetMixer(_DeltaMixer):
    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        (beta,) = gates(x, [self.beta])
        return DeltaNet().scheduled(q=q, k=k, v=v, beta=beta, **run)


class GatedDeltaNetMixer(_DeltaMixer):
    def __init__(self, config: ProteusConfig) -> None:
        super().__init__(config)
        self.decay = Gate(config, DECAY_START)

    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        beta, log_decay = gates(x, [self.beta], [self.decay])
        return GatedDeltaNet().scheduled(q=q, k=k, v=v, log_decay=log_decay, beta=beta, **run)


class KDAMixer(_DeltaMixer):
    def __init__(self, config: ProteusConfig) -> None:
        super().__init__(config)
        # The decay has a logit for each key coordinate, so its projection has a low rank.
        self.decay_proj = Projection(config, config.hidden_size, config.head_dim)
        self.decay = Gate(config, DECAY_START, inputs=config.head_dim, per_head=self.key_dim)

    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        log_decay = gates(self.decay_proj(x), decays=[self.decay])[0].view_as(k)
        (beta,) = gates(x, [self.beta])
        return KDA().scheduled(q=q, k=k, v=v, log_decay=log_decay, beta=beta, **run)


class CombaMixer(_DeltaMixer):
    def __init__(self, config: ProteusConfig) -> None:
        super().__init__(config)
        self.decay = Gate(config, DECAY_START)
        self.feedback = nn.Parameter(torch.empty(config.num_heads))  # the logit of b
        self.correction = nn.Parameter(torch.empty(config.num_heads))  # d

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.feedback)
        nn.init.constant_(self.correction, 0.02)

    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        q, p = q - self.correction[:, None] * k, self.feedback.sigmoid()[:, None] * k
        beta, log_decay = gates(x, [self.beta], [self.decay])
        return Comba().scheduled(q=q, k=k, v=v, p=p, log_decay=log_decay, beta=beta, **run)


class TitansMixer(RecurrentMixer):
    def __init__(
        self,
        config: ProteusConfig,
        chunk: int = TITANS_CHUNK,
        hidden_ratio: int = TITANS_HIDDEN_RATIO,
    ) -> None:
        super().__init__(config, key_dim=config.head_dim)
        schema.Titans.check_values("model.", chunk=chunk, hidden_ratio=hidden_ratio)
        if config.value_dim != self.key_dim:
            raise UserError(
                "Titans' memory adds its input to its output, so values are as wide as keys.",
                "Leave out model.value_expansion; model.hidden_ratio widens the memory.",
            )
        self.chunk = chunk
        self.memory_width = self.key_dim * hidden_ratio * config.memory_expansion
        self.rate, self.momentum = Gate(config), Gate(config)
        self.decay = Gate(config, 6.0)
        self.w1 = nn.Parameter(torch.empty(config.num_heads, self.key_dim, self.memory_width))

    def reset_parameters(self) -> None:
        nn.init.normal_(self.w1)

    def rule(self, soft: bool) -> Titans:
        """Return the rule; if `soft`, one that takes a `scale` for its hidden units."""
        return (SoftTitans if soft else Titans)(self.w1, self.chunk)

    def inputs(self, x: Tensor, v: Tensor) -> dict[str, Tensor]:
        """Return the rule's values and gates."""
        rate, momentum, log_decay = gates(x, [self.rate, self.momentum], [self.decay])
        return {"v": VALUE_GAIN * v, "rate": rate, "momentum": momentum, "log_decay": log_decay}

    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        run |= self.inputs(x, v)
        return self.rule(soft=False).scheduled(q=q, k=k, **run)

    def recur_softly(
        self, gate: Tensor, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any
    ) -> tuple[Tensor, Any]:
        run["kernel"] = "torch" if run["kernel"] in FUSED else run["kernel"]  # it has no other
        scale = gate.expand(*q.shape[:3], -1)
        run |= self.inputs(x, v)
        return self.rule(soft=True).scheduled(q=q, k=k, scale=scale, **run)

    def mixing_flops(self, context: int) -> float:
        """Seven K x D products: two for the key, three for its gradient, two for the query."""
        return 14 * self.memory_width * self.key_dim * self.config.num_heads


class TitansV1Mixer(TitansMixer):
    """The form with a norm on the memory's output, which cannot train at long contexts."""

    def __init__(
        self,
        config: ProteusConfig,
        chunk: int = TITANS_CHUNK,
        hidden_ratio: int = TITANS_HIDDEN_RATIO,
    ) -> None:
        super().__init__(config, chunk, hidden_ratio)
        self.w2 = nn.Parameter(torch.empty(config.num_heads, self.memory_width, self.key_dim))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.w2, std=0.05)

    def block_width(self, schedule: Schedule) -> int:
        Mixer.block_width(self, schedule)  # which refuses all layouts but the plain one
        return self.memory_width

    def rule(self, soft: bool) -> Titans:
        return TitansV1(self.w1, self.w2, self.chunk)

    def inputs(self, x: Tensor, v: Tensor) -> dict[str, Tensor]:
        rate, momentum, log_decay = gates(x, [self.rate, self.momentum], [self.decay])
        # A chunk's steps add up and momentum multiplies them, so both are capped.
        return {"v": v, "rate": 0.05 * rate, "momentum": 0.9 * momentum, "log_decay": log_decay}
