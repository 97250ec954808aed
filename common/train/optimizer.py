"""The optimizer's settings, and the learning rate at each step."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from common.errors import UserError, require_number
from common.plugins import find_subclass


@dataclass(frozen=True)
class OptimizerSettings:
    """Args:
    _target_: the import path of `torch.optim.AdamW`, or of a subclass.
    warmup: the share of the steps over which the rate rises from zero.
    final_lr_share: where the cosine ends, as a share of `lr`.
    """

    _target_: str
    lr: float
    betas: list[float]
    eps: float
    weight_decay: float
    warmup: float
    final_lr_share: float

    def __post_init__(self) -> None:
        self._optimizer_class()
        for key in ("lr", "eps"):
            require_number(f"optimizer.{key}", getattr(self, key), above=0)
        require_number("optimizer.weight_decay", self.weight_decay, at_least=0)
        for key in ("warmup", "final_lr_share"):
            require_number(f"optimizer.{key}", getattr(self, key), at_least=0, at_most=1)
        if not isinstance(self.betas, list) or len(self.betas) != 2:
            raise UserError(f"optimizer.betas={self.betas} is not a pair like [0.9,0.95].")
        for beta in self.betas:
            require_number("optimizer.betas", beta, at_least=0, at_most=0.999999)

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return self._optimizer_class()(
            groups,
            lr=self.lr,
            betas=(float(self.betas[0]), float(self.betas[1])),
            eps=self.eps,
            weight_decay=self.weight_decay,
            fused=groups[0]["params"][0].device.type in ("cpu", "cuda"),
        )

    def learning_rate(self, step: int, steps: int) -> float:
        """Return the rate of step `step` of `steps`, counted from 1: a line up, a cosine down."""
        warmup = round(self.warmup * steps)
        if step <= warmup:
            return self.lr * step / warmup
        cosine = (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
        return self.lr * (self.final_lr_share + (1 - self.final_lr_share) * cosine)

    def _optimizer_class(self) -> Any:
        return find_subclass("optimizer", self._target_, {}, torch.optim.AdamW)
