"""A model's schedule, against the layers whose memories it divides."""

from collections.abc import Iterable
from typing import Any

import torch

from common.base.schedule import Schedule
from common.config.values import Values
from common.errors import UserError
from proteus.config import ProteusConfig
from proteus.layers.block import Block
from proteus.layers.recurrent import RecurrentMixer
from proteus.ops.layout import PLAIN


def build_schedule(settings: Values, config: ProteusConfig, layers: Any) -> Schedule:
    """Return the schedule of `settings`, unless it does not fit this model."""
    schedule = Schedule(**settings)
    mixers = [layer.mixer for layer in layers]
    if schedule.name == "learned" and not any(isinstance(m, RecurrentMixer) for m in mixers):
        raise UserError(
            "schedule=learned needs a recurrent memory.", "Choose another model or schedule."
        )
    widths = {width for m in mixers if (width := m.block_width(schedule)) is not None}
    if not widths and (schedule.axis, schedule.renormalize) != PLAIN:
        raise UserError(
            "schedule.axis and schedule.renormalize need a recurrent memory.",
            "Leave them out, or choose another model.",
        )
    if config.periods and widths:
        raise UserError("model.periods needs softmax attention.", "Use model=hope.")
    widths = {layers[0].mlps[0].width} if config.periods else widths
    for width in sorted(widths):
        schedule.openings(width)
    is_given = schedule.blocks > 1 or schedule.name != "uniform" or settings.get("start")
    if is_given and not widths:
        raise UserError(
            "A transformer has no memory for a schedule to open.",
            "Leave out the schedule, or choose another model.",
        )
    return schedule


def build_tables(schedule: Schedule, layers: Iterable[Block], device: torch.device) -> None:
    """Call this before the layers: building a table inside a compiled block would recompile it."""
    for layer in layers:
        if (width := layer.mixer.block_width(schedule)) is not None:
            schedule.table(width, device)
