"""A context, cut into the segments that are written one after another."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from common.data.batches import NO_TOKEN
from mone.schema.model import MemoryKeys


class Place(NamedTuple):
    """Where writing goes on, after the text that a memory holds already."""

    tokens: int = 0  # positions go on from here, unless they are local
    segments: int = 0  # and so does the schedule of `memory.blocks`
    lead: Tensor | None = None  # [B, overlap], the last tokens. None begins a text.


START = Place()


@dataclass(frozen=True)
class Segment:
    """One segment of each row of a batch. `together` adds an axis of S segments after B."""

    window: Tensor  # [B, overlap + T]: what the backbone sees, padded with `NO_TOKEN`
    positions: Tensor  # [1, T]
    number: int  # counted from 1

    @property
    def overlap(self) -> int:
        return self.window.shape[-1] - self.positions.shape[-1]

    @cached_property
    def window_positions(self) -> Tensor:
        offsets = torch.arange(self.window.shape[-1], device=self.window.device)
        return self.positions[:, :1] + offsets

    @cached_property
    def tokens(self) -> Tensor:
        return self.window[..., self.overlap :].clamp(min=0)

    @cached_property
    def real(self) -> Tensor:
        return self.window[..., self.overlap :] != NO_TOKEN

    @cached_property
    def has_text(self) -> Tensor:
        """Whether a row has any real token, in a shape that broadcasts to its fast weights."""
        return self.real.any(-1).view(-1, 1, 1, 1, 1)

    def without_overlap(self, x: Tensor) -> Tensor:
        return x[..., self.overlap :, :]


def first_lead(backbone: PreTrainedModel, batch: int, overlap: int) -> Tensor:
    """Return what a text's first segment overlaps with: the backbone's end token."""
    ends = backbone.config.eos_token_id or 0
    end = ends[0] if isinstance(ends, list) else ends
    return torch.full((batch, overlap), end, device=backbone.device)


def split(
    context: Tensor, place: Place, settings: MemoryKeys, backbone: PreTrainedModel
) -> list[Segment]:
    """Cut `context` [B, N], and pad its last segment."""
    lead = place.lead
    if lead is None:
        lead = first_lead(backbone, len(context), settings.overlap).to(context.dtype)
    size = min(settings.segment, context.shape[1])
    padded = F.pad(context, (0, -context.shape[1] % size), value=NO_TOKEN)
    windows = torch.cat([lead, padded], 1).unfold(1, settings.overlap + size, size)
    positions = torch.arange(padded.shape[1], device=context.device).view(-1, 1, size)
    positions = positions % size if settings.local_positions else positions + place.tokens
    return [
        Segment(window, positions[index], number=place.segments + index + 1)
        for index, window in enumerate(windows.unbind(1))
    ]


def together(segments: list[Segment]) -> Segment:
    """Return the windows as [B, S, overlap + T], and the positions as [S, T]."""
    windows = torch.stack([segment.window for segment in segments], 1)
    positions = torch.cat([segment.positions for segment in segments])
    return Segment(windows, positions, segments[0].number)


class TokenFeatures(NamedTuple):
    """What the memories of all layers need to know of some tokens."""

    cos: Tensor  # [..., T, K]: the backbone's rotary embedding of their positions
    sin: Tensor
    words: Tensor | None = None  # only for `memory.key_lags`: see `variants.Embeddings`
    embedded: Tensor | None = None  # only for `memory.token_values`

    def value_input(self, x: Tensor) -> Tensor:
        return x if self.embedded is None else self.embedded

    def rotated(self, x: Tensor) -> Tensor:
        """Rotate x [..., T, H, D]. A wider head than the attention's repeats the frequencies."""
        half = x.shape[-1] // 2
        repeats = math.ceil(half / self.cos.shape[-1])  # each holds its frequencies twice
        cos, sin = (t.tile(repeats)[..., None, :half].to(x.dtype) for t in (self.cos, self.sin))
        first, second, odd = x.split([half, half, x.shape[-1] % 2], -1)
        turned = (first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)
        return torch.cat([*turned, odd], -1)
