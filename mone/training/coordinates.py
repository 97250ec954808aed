"""The reparametrization ("coordinates") in which a calibrated model trains.

Each weight is a parameter with entries of about 1, times its natural size, and times a whitening
matrix if it reads a layer's input. One learning rate then suits all, and a rare direction of the
input learns as fast as a common one. A saved model has plain weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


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
