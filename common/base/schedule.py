"""Which blocks of a memory are open at which position.

A schedule function maps a position, counted from 1, to the number of open blocks. `Schedule`
turns it into the position at which each block opens, and those into masks.
"""

import inspect
import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.base.plugins import find
from common.errors import UserError, require_number

NEVER = 2**62
AXES = ("keys", "values", "heads")


def uniform(position: int, blocks: int, horizon: int) -> int:
    """The paper's schedule: one more block every `horizon // blocks` positions."""
    return min(blocks, 1 + (position - 1) // max(1, horizon // blocks))


def power(position: int, blocks: int, horizon: int, exponent: float) -> int:
    """Open blocks sooner (exponent < 1) or later (exponent > 1) than `uniform` does."""
    require_number("schedule.exponent", exponent, above=0)
    # The margin keeps rounding, as in 10 * 0.3, from opening a block one position early.
    return max(1, math.ceil(blocks * min(1, position / horizon) ** exponent - 1e-12))


def constant(position: int, blocks: int, horizon: int, fraction: float) -> int:
    """Keep `fraction` of the blocks open throughout."""
    require_number("schedule.fraction", fraction, above=0, at_most=1)
    return max(1, round(fraction * blocks))


def learned(position: int, blocks: int, horizon: int, ramp: float, lr_share: float) -> int:
    """The approximate initial schedule. Each layer then learns its own opening positions."""
    require_number("schedule.ramp", ramp, above=0)
    require_number("schedule.lr_share", lr_share, at_least=0)
    return uniform(position, blocks, horizon)


SCHEDULES = {"uniform": uniform, "power": power, "constant": constant, "learned": learned}


class Schedule:
    """When each of `blocks` blocks opens.

    Args:
        name: a key of `SCHEDULES`, or `module.function` for a schedule of your own.
        blocks: how many equal blocks the memory is cut into; 1 is the base model.
        horizon: the positions over which they open.
        start: the fraction of blocks open from the first position. The rest follow the function.
        axis, renormalize: the memory axis that the blocks divide, and whether the open part is
            rescaled to the magnitude of the whole.
        options: further arguments of the function.
    """

    def __init__(
        self,
        name: str = "uniform",
        blocks: int = 1,
        horizon: int = 1,
        start: float = 0.0,
        axis: str = "keys",
        renormalize: bool = False,
        **options: Any,
    ) -> None:
        require_number("schedule.blocks", blocks, whole=True, at_least=1)
        require_number("schedule.horizon", horizon, whole=True, at_least=1)
        require_number("schedule.start", start, at_least=0, at_most=1)
        if axis not in AXES:
            raise UserError(
                f"schedule.axis={axis} is not valid.", f"Give one of {', '.join(AXES)}."
            )
        self.axis, self.renormalize = axis, renormalize
        self.name, self.blocks, self.horizon, self.options = name, blocks, horizon, options
        self.head_start = max(0, round(start * blocks) - 1)
        self._function = partial(
            _schedule_function(name, options),
            blocks=blocks - self.head_start,
            horizon=horizon,
            **options,
        )
        self._openings: dict[int, list[int]] = {}
        self._tables: dict[tuple[int, torch.device], Tensor] = {}

    def block_of(self, dim: int) -> list[int]:
        """Return the block of each of `dim` coordinates. The last takes the remainder."""
        if self.blocks > dim:
            parts = "heads" if self.axis == "heads" else "coordinates"
            raise UserError(
                f"schedule.blocks={self.blocks} is more than the memory's {dim} {parts}.",
                f"Use at most {dim} blocks, or a wider memory.",
            )
        return [min(index // (dim // self.blocks), self.blocks - 1) for index in range(dim)]

    def openings(self, dim: int) -> list[int]:
        """Return the first position at which each of `dim` coordinates is open."""
        if dim not in self._openings:
            blocks, by_block = self.block_of(dim), self._block_openings()
            self._openings[dim] = [by_block[block] for block in blocks]
        return self._openings[dim]

    def mask(self, position: Tensor, dim: int) -> Tensor:
        """Return which coordinates are open: position [...], counted from 1 -> bool [..., dim]."""
        return position[..., None] >= self.table(dim, position.device)[1]

    def table(self, dim: int, device: torch.device) -> Tensor:
        """Return `block_of` and `openings` as [2, dim]. It is cached, as a GPU copy would sync."""
        if (dim, device) in self._tables:
            return self._tables[dim, device]
        with torch.inference_mode(False):
            table = torch.tensor([self.block_of(dim), self.openings(dim)], device=device)
        if type(table) is Tensor:  # do not cache a tracer's fake tensor
            self._tables[dim, device] = table
        return table

    def _block_openings(self) -> list[int]:
        def count(position: int) -> int:
            return self.head_start + self._function(position=position)

        positions = range(1, max(self.horizon, self.blocks) + 1)
        counts = [count(position) for position in positions[:: 1 + len(positions) // 8192]]
        if counts != sorted(counts) or counts[0] < 1 or counts[-1] > self.blocks:
            raise UserError(
                f"The schedule {self.name} closes a block, or leaves the range 1..{self.blocks}.",
                "Return a count in that range that never falls as the position grows.",
            )
        found = [bisect_left(positions, block + 1, key=count) for block in range(self.blocks)]
        return [positions[i] if i < len(positions) else NEVER for i in found]


def _schedule_function(name: str, options: dict[str, Any]) -> Callable[..., int]:
    function = find("schedule", name, SCHEDULES)
    # A saved model names its schedule, so call nothing that is not written as one.
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    if list(parameters)[:3] != ["position", "blocks", "horizon"]:
        raise UserError(
            f"{name} is not a schedule.",
            "Name a function whose first arguments are (position, blocks, horizon).",
        )
    try:
        inspect.signature(function).bind(1, 1, 1, **options)
    except TypeError as error:
        known = ", ".join(list(parameters)[3:]) or "none"
        raise UserError(f"Schedule {name}: {error}.", f"Its options are: {known}.") from None
    return function
