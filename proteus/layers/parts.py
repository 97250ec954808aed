"""Small modules. Each sets its own start values, as transformers initialises module by module."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers.initialization import copy_

from proteus.config import ProteusConfig
from proteus.ops.cpp import step
from proteus.ops.cpp.step import Unfit


def start_std(config: ProteusConfig) -> float:
    """Nguyen and Salazar's small init (arXiv 1910.05895): 0.02 at a width of 1,000."""
    return math.sqrt(2 / (5 * config.hidden_size))


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


class Projection(nn.Linear):
    """A linear map with no bias. One that adds to the residual stream starts smaller."""

    def __init__(
        self, config: ProteusConfig, inputs: int, outputs: int, to_residual: bool = False
    ) -> None:
        self.std = start_std(config) / math.sqrt(2 * config.num_hidden_layers if to_residual else 1)
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight)


class TwinProjection(Projection):
    """A projection whose second `twins` outputs start as copies of the first."""

    def __init__(self, config: ProteusConfig, inputs: int, outputs: int, twins: int) -> None:
        self.twins = twins
        super().__init__(config, inputs, outputs)

    def reset_parameters(self) -> None:
        start = torch.empty_like(self.weight).normal_(std=self.std)
        start[self.twins : 2 * self.twins] = start[: self.twins]
        copy_(self.weight, start)


class Gate(nn.Linear):
    """One logit per head and token, in float32: [B, T, hidden] -> [B, T, H].

    `start` is the initial bias: one number, or a range to spread over the heads. A single head
    takes the range's end, which for a decay is the longest memory.

    Args:
        inputs: the input's width, if it is not `hidden`.
        per_head: for more logits than one, which lie side by side and start alike.
    """

    def __init__(
        self,
        config: ProteusConfig,
        start: float | tuple[float, float] = 0.0,
        inputs: int | None = None,
        per_head: int = 1,
    ) -> None:
        self.start = start if isinstance(start, tuple) else (start, start)
        self.std, self.heads = start_std(config), config.num_heads
        super().__init__(inputs or config.hidden_size, self.heads * per_head)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        first, last = self.start
        bias = torch.linspace(first if self.heads > 1 else last, last, self.heads)
        bias = bias.repeat_interleave(self.out_features // self.heads)
        copy_(self.bias, bias)  # transformers' version, which leaves a loaded tensor alone

    def forward(self, x: Tensor) -> Tensor:
        # The bias is added in float32: near 6, bfloat16 moves in steps of 0.03.
        return at_least_float32(_linear(x, self.weight)) + self.bias


class RMSNorm(nn.Module):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(dim)), eps

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if step.takes(x):
            with suppress(Unfit):
                return step.rms_norm(x, weight, self.eps)
        wide = at_least_float32(x)
        return F.rms_norm(wide, x.shape[-1:], weight.to(wide.dtype), self.eps).to(x.dtype)


class CausalConv(nn.Conv1d):
    """A depthwise convolution over the last `size` tokens, whose state is the tokens before.

    With `look_back`, it starts near the identity, and those channels add the previous token.
    """

    def __init__(self, channels: int, size: int, look_back: slice | None = None) -> None:
        self.look_back = look_back
        super().__init__(channels, channels, size, groups=channels, bias=False)

    def reset_parameters(self) -> None:
        if self.look_back is None:
            super().reset_parameters()
            return
        start = torch.empty_like(self.weight).uniform_(-0.1, 0.1)
        start[..., -1] += 1
        start[self.look_back, :, -2:-1] += 1
        copy_(self.weight, start)

    def forward(  # type: ignore[override]
        self, x: Tensor, past: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """x [B, T, C], past [B, size - 1, C] -> the output [B, T, C] and the next `past`."""
        batch, length, channels = x.shape
        past = x.new_zeros(batch, self.kernel_size[0] - 1, channels) if past is None else past
        weight = self.weight
        if step.takes(x):
            with suppress(Unfit):
                return step.convolve(x, past, weight)
        x = torch.cat([past, x], 1)
        if x.is_cpu and x.dtype == torch.bfloat16:  # whose backward pass is 3x as slow there
            with torch.autocast("cpu", enabled=False):
                y = _convolve(x.float(), weight.float()).to(x.dtype)
        else:
            y = _convolve(x, weight)
        return y, x[:, length:].clone()


def gates(
    x: Tensor, shares: Sequence[nn.Module] = (), decays: Sequence[nn.Module] = ()
) -> list[Tensor]:
    """Return the sigmoid of each `Gate` in `shares`, then the log-sigmoid of each in `decays`."""
    if step.takes(x):
        with suppress(Unfit):
            parameters = [unchanged(gate, Gate)._parameters for gate in (*shares, *decays)]
            pairs = [(own.get("weight"), own.get("bias")) for own in parameters]
            return step.gates(x, pairs, first_log=len(shares))
    return [gate(x).sigmoid() for gate in shares] + [F.logsigmoid(gate(x)) for gate in decays]


def unchanged(module: Any, kind: type) -> Any:
    """Return `module` if a kernel may take its place: calling it runs `kind.forward` alone."""
    own = module.__dict__
    is_hooked = own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own
    if type(module) is not kind or is_hooked or _global_forward_hooks or _global_forward_pre_hooks:
        raise Unfit
    return module


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    if step.takes(x) and x.shape[0] == 1 and weight.numel() <= step.SMALL:
        with suppress(Unfit):
            return step.linear(x, weight)
    return F.linear(x, weight)


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Seen as a channels-last image, x [B, T, C] is convolved with no transposing copy."""
    # Through [C, size], the gradient gets the weight's own strides, which DDP warns without.
    taps = weight.squeeze(1)[:, None, None]
    y = F.conv2d(x[:, None].permute(0, 3, 1, 2), taps, groups=x.shape[-1])
    return y.permute(0, 2, 3, 1).squeeze(1)
