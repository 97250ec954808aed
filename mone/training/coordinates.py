"""The reparametrization ("coordinates") in which a calibrated model trains.

Each weight is a parameter with entries of about 1, times its natural size, and times a whitening
matrix if it reads a layer's input. One learning rate then suits all, and a rare direction of the
input learns as fast as a common one. A saved model has plain weights.
"""

import math
from copy import copy
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from mone.model.adapters import Adapters
from mone.training.moments import Moments

RIDGE = 1e-2  # of the mean eigenvalue
DROWN = 30.0  # an adapter this many times as large as its frozen projection dominates it


class Coordinates(nn.Module):
    whitening: Tensor | None

    def __init__(self, size: float, whitening: Tensor | None) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("whitening", whitening, persistent=False)

    def forward(self, parameter: Tensor) -> Tensor:
        if self.whitening is None:
            return self.size * parameter
        with torch.autocast(parameter.device.type, enabled=False):
            return self.size * parameter @ self.whitening

    def inverse(self, weight: Tensor) -> Tensor:
        weight = weight.cpu().double() / self.size
        if self.whitening is None:
            return weight
        return torch.linalg.solve(self.whitening.cpu().double(), weight, left=False)


def place(
    module: nn.Module, name: str, weight: Tensor, size: float, whitening: Tensor | None = None
) -> None:
    """Set a weight, and have it train in units of `size`."""
    parameter = getattr(module, name)
    coordinates = Coordinates(size, whitening)
    parameter.copy_(coordinates.inverse(weight))
    parametrize.register_parametrization(module, name, coordinates.to(parameter))


def plain_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that train in coordinates, as `fold_coordinates` would leave them."""
    return {key: getattr(module, name).detach() for key, (module, name) in _placed(model).items()}


@torch.no_grad()
def load_plain_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Set weights by their plain names, whichever coordinates they train in."""
    placed = _placed(model)
    model.load_state_dict({k: x for k, x in weights.items() if k not in placed}, strict=False)
    for key, (module, name) in placed.items():
        stack = module.parametrizations[name]
        stack.original.copy_(stack[0].inverse(weights[key]))


def _placed(model: nn.Module) -> dict[str, tuple[Any, str]]:
    return {
        f"{path}.{name}": (module, name)
        for path, module in model.named_modules()
        for name in getattr(module, "parametrizations", ())
    }


def fold_coordinates(model: nn.Module) -> None:
    """Turn what trained in these coordinates into plain weights."""
    for module, name in _placed(model).values():
        parametrize.remove_parametrizations(module, name)


class Layer:
    """One layer's frozen attention, and the averaged `Moments` of its input."""

    def __init__(self, backbone: Any, index: int, moments: Moments) -> None:
        self.attention = backbone.model.layers[index].self_attn.frozen
        self.hidden: int = self.attention.q_proj.in_features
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
        weight, bias = (getattr(getattr(self.attention, name), part) for part in ("weight", "bias"))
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


def inverse_root(moment: Tensor, ridge: float = RIDGE) -> Tensor:
    values, vectors = torch.linalg.eigh(moment)
    return vectors * (values.clamp(min=0) + ridge * values.mean()).rsqrt() @ vectors.T


def orthogonal(rows: int, columns: int) -> Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns, dtype=torch.float64))
