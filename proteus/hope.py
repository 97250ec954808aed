"""How Hope's chain of MLPs is trained: each at its own period, block by block.

Here the schedule runs over optimizer steps, and gates the update of the MLPs' hidden units.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from common.base.schedule import Schedule
from common.config.values import Values
from proteus.config import ProteusConfig


def chain_groups(layers: Iterable[Any], schedule: Schedule, config: ProteusConfig) -> list[Values]:
    """Return `GatedAdamW`'s parameter groups for the chains of `layers`."""
    groups = []
    for index, period in enumerate(config.periods or ()):
        mlps = [layer.mlps[index] for layer in layers]
        gated = {
            "period": period,
            "openings": schedule.openings(mlps[0].width),
            "decay_locked": config.decay_locked,
            "restart_bias_correction": config.restart_bias_correction,
        }
        into_units = [p.weight for mlp in mlps for p in (mlp.gate_proj, mlp.up_proj)]
        groups += [
            gated | {"params": into_units, "unit_axis": 0},
            gated | {"params": [mlp.down_proj.weight for mlp in mlps], "unit_axis": 1},
            {"params": [mlp.norm.weight for mlp in mlps], "period": period, "weight_decay": 0.0},
        ]
    return groups


def open_units(layers: Iterable[Any], schedule: Schedule, step: int) -> None:
    """Show the forward pass the units that are open at `step`, counted from 1."""
    for layer in layers:
        for mlp in layer.mlps:
            mlp.open_units.copy_(schedule.table(mlp.width, mlp.open_units.device)[1] <= step)


class GatedAdamW(torch.optim.AdamW):
    """AdamW whose groups may be updated less often, and unit by unit.

    A group without `period` is plain AdamW's. The others take these keys:

        period: update every so many steps, with the mean gradient since the last update.
        openings: the step, counted from 1, at which each unit opens. Default: all at once.
        unit_axis: the axis of the parameters that `openings` runs along.
        decay_locked: whether locked units get weight decay. They never get anything else.
        restart_bias_correction: whether a unit's bias correction counts from its opening.
    """

    def __init__(self, params: ParamsT, **options: Any) -> None:
        # Fused, AdamW would expect the state of every group in its own layout.
        options["fused"] = None
        super().__init__(params, **options)

    @torch.no_grad()
    def drop_locked_gradients(self) -> None:
        """Zero the gradients of locked units. Call it before clipping, so they do not count."""
        for group, parameters in self._periodic_groups():
            openings = self._openings(group)
            for parameter in parameters:
                step = self.state[parameter].get("step", 0) + 1
                _local(parameter.grad).masked_fill_(openings > step, 0)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group, parameters in self._periodic_groups():
            openings = self._openings(group)
            for parameter in parameters:
                self._update(parameter, group, openings)
        groups = self.param_groups
        self.param_groups = [group for group in groups if "period" not in group]
        try:
            super().step()
        finally:
            self.param_groups = groups
        return loss

    def _periodic_groups(self) -> Iterator[tuple[Values, list[Tensor]]]:
        for group in self.param_groups:
            if "period" in group:
                yield group, [p for p in group["params"] if p.grad is not None]

    @staticmethod
    def _openings(group: Values) -> Tensor:
        """Return the group's openings, shaped to broadcast against its parameters."""
        first = group["params"][0]
        shape = [-1 if axis == group.get("unit_axis") else 1 for axis in range(first.ndim)]
        openings = _on_device(tuple(group.get("openings", [1])), first.device).view(shape)
        if hasattr(first, "device_mesh") and group.get("unit_axis") == 0:
            from torch.distributed.tensor import distribute_tensor

            # FSDP shards the first axis, so this rank has only some of the units.
            where = first.device_mesh, first.placements
            return distribute_tensor(openings, *where, src_data_rank=None).to_local()
        return openings

    def _update(self, parameter: Tensor, group: Values, openings: Tensor) -> None:
        state, period = self.state[parameter], group["period"]
        if not state:
            state["step"] = torch.tensor(0.0)
            for name in ("exp_avg", "exp_avg_sq", "pending")[: 2 + (period > 1)]:
                state[name] = torch.zeros_like(parameter)
        step = int(state["step"].add_(1))
        is_open = openings <= step
        grad = _local(parameter.grad).masked_fill(~is_open, 0)
        parameter, state = _local(parameter), {name: _local(x) for name, x in state.items()}
        if period > 1:
            state["pending"].add_(grad)
            if step % period:
                return
            grad = state["pending"] / period
            state["pending"].zero_()

        beta1, beta2 = group["betas"]
        state["exp_avg"].lerp_(grad, 1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        missed = (openings - 1) // period * group.get("restart_bias_correction", True)
        updates = (step // period - missed).clamp(min=1).double()
        correction1, correction2 = ((1 - beta**updates).to(grad.dtype) for beta in (beta1, beta2))
        denominator = (state["exp_avg_sq"] / correction2).sqrt_().add_(group["eps"])
        decayed = parameter * (1 - group["lr"] * group["weight_decay"])
        updated = decayed.addcdiv(state["exp_avg"] / correction1, denominator, value=-group["lr"])
        locked = decayed if group.get("decay_locked") else parameter
        parameter.copy_(torch.where(is_open, updated, locked))


@cache  # a copy to a GPU would sync
def _on_device(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)


def _local(tensor: Any) -> Tensor:
    """Return this rank's part of a sharded tensor, as a view."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
