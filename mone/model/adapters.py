"""Low-rank adapters (LoRA), initialized to leave the output unchanged."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mone.model.settings import MemorySettings

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


class Adapters(nn.Module):
    """LoRA on those projections of an attention module that are in `names`.

    Args:
        width: the adapters' output width, if it differs from the projection's.
    """

    def __init__(
        self,
        attention: Any,
        settings: MemorySettings,
        names: Sequence[str] = PROJECTIONS,
        width: int | None = None,
    ) -> None:
        super().__init__()
        self.scale = settings.alpha / settings.rank
        self.down: Any = nn.ModuleDict()
        self.up: Any = nn.ModuleDict()
        for name in names:
            frozen = getattr(attention, name)
            self.down[name] = nn.Linear(frozen.in_features, settings.rank, bias=False)
            self.up[name] = up = nn.Linear(settings.rank, width or frozen.out_features, bias=False)
            nn.init.zeros_(up.weight)

    def forward(self, attention: Any, name: str, x: Tensor) -> Tensor:
        frozen = getattr(attention, name)
        if name not in self.up:
            return frozen(x)
        if _merging_pays(frozen, x):
            up, down = self.up[name].weight, self.down[name].weight
            return F.linear(x, torch.addmm(frozen.weight, up, down, alpha=self.scale), frozen.bias)
        return self.added_to(frozen(x), name, x)

    def added_to(self, projected: Tensor, name: str, x: Tensor) -> Tensor:
        return torch.add(projected, self.up[name](self.down[name](x)), alpha=self.scale)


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
