"""The MLPs that follow a mixer: one, or Hope's chain."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from proteus.config import ProteusConfig
from proteus.layers.parts import Projection, RMSNorm


class MLP(nn.Module):
    """A residual SwiGLU with its own norm."""

    open_units: Tensor | None  # [width], where Hope's locked units are left out of the forward pass

    def __init__(self, config: ProteusConfig, width: int) -> None:
        super().__init__()
        self.width = width
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gate_proj = Projection(config, config.hidden_size, width)
        self.up_proj = Projection(config, config.hidden_size, width)
        self.down_proj = Projection(config, width, config.hidden_size, to_residual=True)
        masked = config.periods and config.mask_forward
        self.register_buffer("open_units", torch.ones(width) if masked else None)

    def reset_parameters(self) -> None:
        if self.open_units is not None:
            nn.init.ones_(self.open_units)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        hidden = F.silu(self.gate_proj(normed)) * self.up_proj(normed)
        if self.open_units is not None:
            hidden = hidden * self.open_units.to(hidden.dtype)
        return x + self.down_proj(hidden)
