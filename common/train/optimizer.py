"""`OptimizerSettings`, kept under its released name and arguments."""

from common.config.training import Optimizer


def OptimizerSettings(
    _target_: str,
    lr: float,
    betas: list[float],
    eps: float,
    weight_decay: float,
    warmup: float,
    final_lr_share: float,
) -> Optimizer:
    return Optimizer.parse(dict(locals()), "optimizer.")
