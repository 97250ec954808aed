"""The layers of flash-linear-attention's models, on our rules, so that its checkpoints open.

They differ from those of `rules.py` in Mamba-2's form of the decay, in a choice of output gate, and
in the scale of the queries.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from proteus.config import ProteusConfig
from proteus.layers.mixer import Tokens
from proteus.layers.parts import Gate, at_least_float32
from proteus.layers.recurrent import RecurrentMixer
from proteus.ops.comba import Comba
from proteus.ops.deltanet import DeltaNet, GatedDeltaNet
from proteus.ops.rule import Rule
from proteus.schema.fla import FlaLayer, OutputGate

UNIT_EPS = 1e-6
GATES: dict[str, Callable[[Tensor], Tensor]] = {"swish": F.silu, "sigmoid": torch.sigmoid}
# Heads start with memories from about 10 to about 1,000 tokens long.
STEP_START = (math.log(0.1), math.log(0.001))


class _FlaMixer(RecurrentMixer):
    rule: type[Rule]

    def __init__(
        self,
        config: ProteusConfig,
        output_gate: OutputGate = "swish",
        negative_eigenvalues: bool = False,
    ) -> None:
        super().__init__(config)
        FlaLayer.check_values(
            "model.", output_gate=output_gate, negative_eigenvalues=negative_eigenvalues
        )
        self.output_gate = output_gate
        self.largest_beta = 2.0 if negative_eigenvalues else 1.0
        self.beta = Gate(config)
        if output_gate == "none":
            del self.gate_proj

    @abstractmethod
    def inputs(self, x: Tensor, q: Tensor, k: Tensor) -> dict[str, Tensor]:
        """Return the rule's own inputs, from q and k that are not normalized yet."""

    def forward(self, x: Tensor, tokens: Tokens, state: Any) -> tuple[Tensor, Any]:
        y, state = self.read(x, tokens, state)
        y = y.flatten(2)
        if self.output_gate != "none":
            y = y * GATES[self.output_gate](self.gate_proj(x))
        return self.o_proj(y), state

    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        run |= self._all_inputs(x, q, k, v)
        return self.rule().scheduled(**run)

    def recur_softly(
        self, gate: Tensor, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any
    ) -> tuple[Tensor, Any]:
        run |= self._all_inputs(x, q, k, v)
        run |= {name: run[name] * gate for name in ("k", "p") if name in run}
        return self.rule().scheduled(**run)

    def mixing_flops(self, context: int) -> float:
        return 1.5 * super().mixing_flops(context)

    def _activated(self, qkv: Tensor) -> list[Tensor]:
        """Comba corrects its queries before they are normalized."""
        parts = F.silu(qkv).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (self.config.num_heads, -1)) for part in parts)
        return [at_least_float32(q), at_least_float32(k), v]

    def _all_inputs(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        inputs = self.inputs(x, q, k)
        # The output's norm does not undo this scale, as its epsilon is not small beside a read.
        inputs["q"] = inputs["q"] * self.key_dim**-0.5
        return inputs | {"v": v, "beta": self.largest_beta * self.beta(x).sigmoid()}


class FlaDeltaNetMixer(_FlaMixer):
    rule = DeltaNet

    def inputs(self, x: Tensor, q: Tensor, k: Tensor) -> dict[str, Tensor]:
        return {"q": _unit(q), "k": _unit(k)}


class FlaGatedDeltaNetMixer(_FlaMixer):
    rule: type[Rule] = GatedDeltaNet

    def __init__(
        self,
        config: ProteusConfig,
        output_gate: OutputGate = "swish",
        negative_eigenvalues: bool = False,
    ) -> None:
        super().__init__(config, output_gate, negative_eigenvalues)
        self.step = Gate(config, STEP_START)
        self.log_rate = nn.Parameter(torch.empty(config.num_heads))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_rate)

    def inputs(self, x: Tensor, q: Tensor, k: Tensor) -> dict[str, Tensor]:
        log_decay = -at_least_float32(self.log_rate).exp() * F.softplus(self.step(x))
        return {"q": _unit(q), "k": _unit(k), "log_decay": log_decay}


class FlaCombaMixer(FlaGatedDeltaNetMixer):
    rule = Comba

    def __init__(
        self,
        config: ProteusConfig,
        output_gate: OutputGate = "swish",
        negative_eigenvalues: bool = False,
    ) -> None:
        super().__init__(config, output_gate, negative_eigenvalues)
        self.feedback = nn.Parameter(torch.empty(config.num_heads))  # the logit of b
        self.correction = nn.Parameter(torch.empty(config.num_heads))  # d

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.ones_(self.feedback)
        nn.init.ones_(self.correction)

    def inputs(self, x: Tensor, q: Tensor, k: Tensor) -> dict[str, Tensor]:
        """p is normalized too, so unlike in `CombaMixer`, b hardly weakens the feedback."""
        p = self.feedback.sigmoid()[:, None] * k
        return super().inputs(x, q - self.correction[:, None] * p, k) | {"p": _unit(p)}


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + UNIT_EPS)
