"""One layer's statistics, and the setting of weights in the coordinates that they give."""

import math
from copy import copy
from typing import Literal

import torch
from torch import Tensor, nn

from mone.model.adapters import Adapters
from mone.model.network import MoNe
from mone.training.coordinates import place
from mone.training.init.calibrated.moments import Moments
from mone.training.init.linalg import inverse_root

DROWN = 30.0  # an adapter this many times as large as its frozen projection dominates it


class Layer:
    """One layer's frozen attention, and the averaged `Moments` of its input."""

    def __init__(self, model: MoNe, index: int, moments: Moments) -> None:
        self.attention = model.attention(index).frozen
        self.hidden = self.attention.q_proj.in_features
        ours = (name for name in moments if name.startswith(f"{index}."))
        self.moments = {n.partition(".")[2]: moments[n] / moments[n][-1, -1] for n in ours}
        self.second = self.moments["inputs"][:-1, :-1]
        self.whitening = inverse_root(self.second)
        self.stream_size = float(self.moments["size"][0, -1])

    def for_values(self) -> "Layer":
        """Return the layer as the memory's values see it, which `token_values` changes."""
        if (tokens := self.moments.get("embedded")) is None:
            return self
        layer, own = copy(self), [*range(self.hidden), -1]
        layer.moments = {"inputs": tokens[own][:, own], "tokens": tokens}
        layer.second = tokens[: self.hidden, : self.hidden]
        layer.whitening = inverse_root(layer.second)
        return layer

    def size_of(self, name: str) -> float:
        """Return the root mean square of a frozen projection's output."""
        affine = self.affine(name)
        return float((affine @ self.moments["inputs"] * affine).sum(1).mean().sqrt())

    def affine(self, name: str) -> Tensor:
        """Return a frozen projection's weight, with its bias as a last column."""
        projection = getattr(self.attention, name)
        weight, bias = projection.weight, projection.bias
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        return torch.cat([weight, bias[:, None]], 1).cpu().double()

    def adapter(
        self,
        adapters: Adapters,
        name: str,
        size: float,
        reads: Literal["inputs", "values", "entries"] = "inputs",
        down: Tensor | None = None,
        up: Tensor | None = None,
    ) -> None:
        """Make an adapter `size` * `up` @ `down`, or zero without them.

        Args:
            reads: the layer's input, the attention's mixed values, or a memory's entries.
            down, up: with a code of unit variance between them. The rest of the rank is random.
        """
        lower, upper = adapters.down[name], adapters.up[name]
        rank, width = lower.weight.shape
        unit = 1 / math.sqrt(width) / (self.size_of("v_proj") if reads == "values" else 1)
        whitening = self.whitening if reads == "inputs" else None
        first = unit * torch.randn(rank, width).double()
        first = first if whitening is None else first @ whitening
        second = torch.zeros(upper.weight.shape).double()
        if down is not None and up is not None:
            first[: len(down)], second[:, : len(down)] = down, up
        place(lower, "weight", first, unit, whitening)
        gain = size / adapters.scale
        place(upper, "weight", gain * second, gain / math.sqrt(rank))

    def linear(self, module: nn.Linear, weight: Tensor, bias: Tensor, size: float) -> None:
        """Set a map of the layer's input whose outputs are of about `size`."""
        place(module, "weight", weight, size / self.hidden, self.whitening)
        place(module, "bias", bias, size / math.sqrt(self.hidden))
