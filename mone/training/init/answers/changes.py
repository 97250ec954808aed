"""The coordinates in which `fitting` moves a memory's weights: one step size suits them all."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from mone.model.memory import LayerMemory
from mone.training.init.answers.roles import STORING, Addressed
from mone.training.init.linalg import inverse_root

RIDGE = 0.02  # of an input's mean variance
CODE_UNIT = 0.6  # what a change of size 1 does to an adapter's code, relative to that code


class Change(nn.Module):
    """A weight as its first value plus a change, so that weight decay pulls it back there."""

    def __init__(self, first: Tensor, scaled: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.first, self.scaled = first.detach().clone(), scaled

    def forward(self, change: Tensor) -> Tensor:
        return self.first + self.scaled(change)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return torch.zeros_like(weight)


def train_as_changes(memory: LayerMemory, addressed: list[Addressed]) -> list[Tensor]:
    """Parametrize the memory's own adapters, W_in and W_gate. Return what there is to train."""
    inputs = {
        "q_proj": [(each.ranks, each.asking) for each in addressed],
        "k_proj": [(each.ranks, each.written) for each in addressed],
        "v_proj": [(slice(None), torch.cat([each.written for each in addressed]))],
    }
    changes = []
    for name, by_ranks in inputs.items():
        down, up = memory.own.down[name], memory.own.up[name]
        maps = [(ranks, _whitening(down, up, ranks, x.double())) for ranks, x in by_ranks]
        changes.append(_as_change(down, "weight", partial(_whitened, maps)))
        if name != "v_proj":  # whose layout the entries decode
            changes.append(_as_change(up, "weight", _typical_size(up.weight).mul))
    units = torch.zeros_like(memory.start)
    for matrix in range(2):
        units[STORING, matrix, 1:] = _typical_size(memory.start[STORING, matrix, 1:])
    return [*changes, _as_change(memory, "start", units.mul)]


def _whitening(down: nn.Linear, up: nn.Linear, ranks: slice, x: Tensor) -> Tensor:
    """Return the map [hidden, hidden] from a change to those rows of `down`, which read `x`."""
    moment = x.T @ x / len(x)
    whitening = inverse_root(moment, RIDGE * float(x.var(0).mean() / moment.diag().mean()))
    code = (x @ down.weight[ranks].double().T).std(0)[up.weight[:, ranks].any(0)].mean()
    return (CODE_UNIT * code / x.shape[1] ** 0.5 * whitening).float()


def _whitened(maps: list[tuple[slice, Tensor]], change: Tensor) -> Tensor:
    rows = torch.cat([change[ranks] @ whitening for ranks, whitening in maps])
    return F.pad(rows, (0, 0, 0, len(change) - len(rows)))


def _as_change(module: nn.Module, name: str, scaled: Callable[[Tensor], Tensor]) -> Tensor:
    parametrize.register_parametrization(module, name, Change(getattr(module, name), scaled))
    return attrgetter(f"parametrizations.{name}.original")(module).requires_grad_()


def _typical_size(weight: Tensor) -> Tensor:
    """Return the size of the entries that are not zero, in their places, so that zeros stay."""
    is_used = weight != 0
    return is_used * weight[is_used].square().mean().sqrt()
