"""The adapters that turn a read into a memory entry.

A read has constants, each of which stands for a key and a value, and the code of what it recalled.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.adapters import Attention
from mone.model.memory import LayerMemory
from mone.training.init.linalg import rms, set_adapter

KEY_PACE = 0.1  # at which a key learns to depend on the code, relative to its constants
VALUE_PACE = 2.0  # at which a constant's value learns, relative to one channel of the code


class Constant(NamedTuple):
    read: Tensor  # [hidden]
    key: Tensor  # [the attention's key width]
    value: Tensor | None = None  # None stays at nothing


class ReadOut(NamedTuple):
    """AdamW's steps have a fixed size, so it is an adapter's smaller factor that learns."""

    recover: Tensor  # [rank, hidden]: from a read to its code
    decode: Tensor  # [the attention's value width, rank]
    loudness: float  # up to 1. With less, the entries start fainter and change more slowly.
    key_up: float  # the sizes of the adapters' upper factors
    value_up: float


def constant_read(memory: LayerMemory, heads: int, channel: int = 0) -> Tensor:
    """Return the read [hidden] whose first `heads` have that channel alone."""
    read = torch.zeros(memory.settings.heads, memory.start.shape[-1])
    read[:heads, channel] = read.shape[1] ** 0.5
    return memory.gate * read.flatten()


def start_entries(
    memory: LayerMemory, frozen: Attention, constants: list[Constant], read_out: ReadOut
) -> None:
    _start_values(memory, frozen, constants, read_out)
    _start_keys(memory, frozen, constants, read_out)


def _start_values(
    memory: LayerMemory, frozen: Attention, constants: list[Constant], read_out: ReadOut
) -> None:
    """Turn the code into a value, and replace what the frozen map makes of the constants."""
    recover, decode = read_out.loudness * read_out.recover, read_out.decode
    factor = rms(decode) / read_out.value_up
    values = [_missing_value(frozen, each) for each in constants]
    # The smallest component comes last, where it gives way if the rank is short.
    down = torch.cat([_detectors(constants), recover.flip(0)])
    up = torch.cat([torch.stack(values, 1), decode.flip(1)], 1)
    paces = [1.0 if each.value is None else factor * VALUE_PACE for each in constants]
    scales = torch.tensor(paces + [factor] * len(recover))
    set_adapter(memory.entries, "v_proj", scales[:, None] * down, up / scales)


def _missing_value(frozen: Attention, constant: Constant) -> Tensor:
    if constant.value is None:
        return -frozen.v_proj.weight @ constant.read
    return constant.value - frozen.v_proj(constant.read)


def _start_keys(
    memory: LayerMemory, frozen: Attention, constants: list[Constant], read_out: ReadOut
) -> None:
    """Turn each constant into its key. The code starts with no effect on it."""
    up = torch.stack([each.key - frozen.k_proj(each.read) for each in constants], 1)
    factor = read_out.loudness / read_out.key_up * rms(up)
    down = factor * torch.cat([_detectors(constants), KEY_PACE * read_out.recover])
    set_adapter(memory.entries, "k_proj", down, F.pad(up / factor, (0, len(read_out.recover))))


def _detectors(constants: list[Constant]) -> Tensor:
    """Return the rows [constants, hidden] that each give 1 for their own read."""
    return torch.stack([each.read / each.read.square().sum() for each in constants])
