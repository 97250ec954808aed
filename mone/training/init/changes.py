"""The coordinates in which `fitting` moves a memory's weights: one step size suits them all."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from mone.model.memory import LayerMemory
from mone.training.init.induction import STORING
from mone.training.init.linalg import inverse_root
from mone.training.init.located import Answer

RIDGE = 0.02  # of an input's mean variance
CODE_UNIT = 0.6  # what a change of size 1 does to an adapter's code, relative to that code


class Change(nn.Module):
    """A weight as its first value plus a change, so that weight decay pulls it back there."""

    def __init__(self, first: Tensor, unit: Tensor, whitening: Tensor | None) -> None:
        super().__init__()
        self.first, self.unit, self.whitening = first.detach().clone(), unit, whitening

    def forward(self, change: Tensor) -> Tensor:
        change = change if self.whitening is None else change @ self.whitening
        return self.first + self.unit * change

    def right_inverse(self, weight: Tensor) -> Tensor:
        return torch.zeros_like(weight)


def train_as_changes(memory: LayerMemory, answers: list[Answer]) -> list[Tensor]:
    """Parametrize the memory's own adapters, W_in and W_gate. Return what there is to train."""
    written = torch.cat([answer.written[answer.sources] for answer in answers]).double()
    asking = torch.cat([answer.asking for answer in answers]).double()
    changes = []
    for name, x in (("q_proj", asking), ("k_proj", written), ("v_proj", written)):
        down, up = memory.own.down[name], memory.own.up[name]
        moment = x.T @ x / len(x)
        whitening = inverse_root(moment, RIDGE * float(x.var(0).mean() / moment.diag().mean()))
        code = (x @ down.weight.double().T).std(0)[up.weight.any(0)].mean()
        unit = CODE_UNIT * code / x.shape[1] ** 0.5
        changes.append(_as_change(down, "weight", unit.float(), whitening.float()))
        if name != "v_proj":  # whose layout the entries decode
            changes.append(_as_change(up, "weight", _typical_size(up.weight)))
    units = torch.zeros_like(memory.start)
    for matrix in range(2):
        units[STORING, matrix, 1:] = _typical_size(memory.start[STORING, matrix, 1:])
    return [*changes, _as_change(memory, "start", units)]


def _as_change(
    module: nn.Module, name: str, unit: Tensor, whitening: Tensor | None = None
) -> Tensor:
    parametrize.register_parametrization(
        module, name, Change(getattr(module, name), unit, whitening)
    )
    return module.get_parameter(f"parametrizations.{name}.original")


def _typical_size(weight: Tensor) -> Tensor:
    """Return the size of the entries that are not zero, in their places, so that zeros stay."""
    is_used = weight != 0
    return is_used * weight[is_used].square().mean().sqrt()
