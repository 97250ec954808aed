"""The `optimizer` keys, as one torch optimizer: AdamW, or Muon together with AdamW."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Muon, Optimizer

from common.config import training
from common.config.values import Values
from common.errors import UserError
from common.train.model import Trainable


def build_optimizer(keys: training.Optimizer, model: Trainable) -> Optimizer:
    groups = model.parameter_groups()
    if keys.name == "adamw":
        return _adamw(keys, groups)
    matrices = set(muon_matrices(model))
    muon = Muon(
        _restricted(groups, matrices),
        lr=keys.lr,
        weight_decay=keys.weight_decay,
        # Its updates get the size of AdamW's, so that one rate and one decay serve both.
        adjust_lr_fn="match_rms_adamw",
    )
    others = _restricted(groups, set(model.parameters()) - matrices)
    return MuonWithAdamW(muon, _adamw(keys, others))


def muon_matrices(model: Trainable) -> list[Tensor]:
    if not (matrices := model.hidden_matrices()):
        raise UserError(
            "This model has no hidden matrices for Muon to train.", "Use optimizer.name=adamw."
        )
    return matrices


class MuonWithAdamW(Optimizer):
    """Two optimizers with one list of groups and one state, which is what the loop saves."""

    def __init__(self, muon: Muon, adamw: AdamW) -> None:
        super().__init__([*muon.param_groups, *adamw.param_groups], defaults={})
        self.muon, self.adamw = muon, adamw

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # Handed over at each step, since loading a checkpoint replaces the groups and the state.
        count = len(self.muon.param_groups)
        self.muon.param_groups = self.param_groups[:count]
        self.adamw.param_groups = self.param_groups[count:]
        for optimizer in (self.muon, self.adamw):
            optimizer.state = self.state
            optimizer.step()
        return loss


def _adamw(keys: training.Optimizer, groups: list[Values]) -> AdamW:
    return keys.find_class()(
        groups,
        lr=keys.lr,
        betas=(keys.betas[0], keys.betas[1]),
        eps=keys.eps,
        weight_decay=keys.weight_decay,
        fused=groups[0]["params"][0].device.type in ("cpu", "cuda"),
    )


def _restricted(groups: list[Values], kept: Collection[Tensor]) -> list[Values]:
    """Return the groups with only the `kept` parameters, leaving out those that have none."""
    parts = (group | {"params": [p for p in group["params"] if p in kept]} for group in groups)
    return [part for part in parts if part["params"]]
