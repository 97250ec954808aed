"""Entries that speak only where an answer is predicted.

The first head stores nothing. It classifies each token, and reads one of two constants:

    in ordinary text    a silent key, which leaves the backbone's attention as it was
    in an answer        a loud key, with which a token attends to its own entry
"""

import math

import torch
from torch import Tensor

from common.errors import UserError
from mone.training.init.answers.asked import Questions
from mone.training.init.entries import Constant, constant_read
from mone.training.init.entry_keys import loud_key, quiet_key
from mone.training.init.induction import dominant_size, slow_channels
from mone.training.init.layers import Layer
from mone.training.init.linalg import classifier

STEEPNESS = 10.0  # the switch is half way where the classifier gives the inverse of this
SILENT_MARGIN = 12.0  # of an entry's logit in ordinary text, below the others' log-sum-exp


def add_switch(
    layer: Layer, filler: Tensor, questions: Questions, is_loud: Tensor
) -> list[Constant]:
    """Set the first head, and return its constants. `is_loud` [B, T] is for `questions`."""
    if not is_loud.any():
        raise UserError(
            f"None of the first {len(is_loud)} examples asks for layer {layer.number}'s answers.",
            "Give each kind of task a larger share of the data, or use one memory layer.",
        )
    memory, x = layer.memory, questions.x
    silent = Constant(constant_read(memory, heads=1), quiet_key(layer, SILENT_MARGIN))
    ordinary = torch.cat([filler, x[questions.is_real & ~is_loud].to(filler)])
    _set_first_head(layer, is_answer=classifier(x[is_loud], ordinary))
    loud = Constant(
        read=constant_read(memory, heads=1, channel=1),
        key=loud_key(layer, x, is_loud, questions.rotary),
        value=layer.attention.frozen.v_proj(x[questions.is_real]).mean(0),
    )
    return [silent, loud]


def _set_first_head(layer: Layer, is_answer: Tensor) -> None:
    """Its query has two channels: a constant, and the positive part of `is_answer`."""
    _, memory, attention, seen = layer
    dim = memory.start.shape[-1]
    size = dominant_size(attention.frozen, "q_proj", seen) * math.sqrt(dim)
    silent, _, loud, *_ = slow_channels(memory, seen.frequencies)
    down, up = memory.own.down["q_proj"].weight, memory.own.up["q_proj"].weight
    down[-1] = is_answer[:-1]
    up[:dim] = 0
    up[loud, -1] = STEEPNESS * size / memory.own.scale
    memory.q_shift[:dim] = -size
    memory.q_shift[silent] = size
    memory.q_shift[loud] = STEEPNESS * size * is_answer[-1]
    w_in, w_gate, w_out = memory.start[0]
    for unit, channel in enumerate((silent, loud)):
        w_in[unit, channel] = w_gate[unit, channel] = w_out[unit, unit] = STEEPNESS
