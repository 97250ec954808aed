"""Low-rank adapters (LoRA), initialized to leave the output unchanged."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from mone.schema.model import MemoryKeys

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


class Attention(Protocol):
    """What MoNe uses of a backbone's attention module."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear
    head_dim: int
    scaling: float
    layer_idx: int
    config: PreTrainedConfig

    def __call__(self, **inputs: object) -> tuple[Tensor, None]: ...


class Adapters(nn.Module):
    """LoRA on some projections of an attention module. A new one has none."""

    def __init__(self, settings: MemoryKeys) -> None:
        super().__init__()
        self.rank = settings.rank
        self.scale = settings.alpha / settings.rank
        self.down = cast(dict[str, nn.Linear], nn.ModuleDict())
        self.up = cast(dict[str, nn.Linear], nn.ModuleDict())

    def adapt(self, attention: Attention, names: Sequence[str], width: int | None = None) -> None:
        """Add adapters. Their output has `width` channels, or by default the projection's."""
        for name in names:
            frozen = getattr(attention, name)
            self.down[name] = nn.Linear(frozen.in_features, self.rank, bias=False)
            self.up[name] = nn.Linear(self.rank, width or frozen.out_features, bias=False)
            nn.init.zeros_(self.up[name].weight)

    def forward(self, attention: Attention, name: str, x: Tensor) -> Tensor:
        frozen = getattr(attention, name)
        if name in self.up and _merging_pays(frozen, x):
            up, down = self.up[name].weight, self.down[name].weight
            return F.linear(x, torch.addmm(frozen.weight, up, down, alpha=self.scale), frozen.bias)
        return self.added_to(frozen(x), name, x)

    def added_to(self, projected: Tensor, name: str, x: Tensor) -> Tensor:
        if name not in self.up:
            return projected
        return torch.add(projected, self.up[name](self.down[name](x)), alpha=self.scale)


class AdaptedAttention(NamedTuple):
    """A layer's attention, with the adapters of `memory.adapted_layers` if it is one of those."""

    frozen: Attention
    adapters: Adapters

    def project(self, name: str, x: Tensor) -> Tensor:
        return self.adapters(self.frozen, name, x)


class Projections(NamedTuple):
    """A layer's normed input [B, T, hidden], and its attention's k and v projections."""

    x: Tensor
    k: Tensor
    v: Tensor


def _merging_pays(frozen: nn.Linear, x: Tensor) -> bool:
    """For many tokens, adding an adapter to the weight takes fewer FLOPs than applying it.

    Not in training, where the whole weight would need a gradient, nor in 16 bits, which would round
    a small change away.
    """
    if torch.is_grad_enabled() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    outputs, inputs = frozen.weight.shape
    tokens = x.numel() // inputs
    return frozen.weight.dtype == torch.float32 and tokens * (inputs + outputs) > inputs * outputs
