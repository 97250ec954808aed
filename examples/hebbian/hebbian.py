"""A kind of memory for MoNe: linear attention, whose one matrix adds up values under their keys."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from mone.model.adapters import Attention, Projections
from mone.model.kind import AttendedMemory
from mone.model.segments import Segment, TokenFeatures
from mone.schema.model import MemoryKeys


class Sums(NamedTuple):
    matrix: Tensor  # [B, key width, hidden]


class Hebbian(AttendedMemory):
    def __init__(self, attention: Attention, settings: MemoryKeys, key_width: int = 64) -> None:
        super().__init__(attention, settings)
        self.key = nn.Linear(self.hidden, key_width)
        self.query = nn.Linear(self.hidden, key_width)
        self.rate = nn.Linear(self.hidden, 1)
        self.out = nn.Linear(self.hidden, self.hidden, bias=False)
        nn.init.zeros_(self.out.weight)

    def unwritten(self, batch: int) -> Sums:
        return Sums(self.key.weight.new_zeros(batch, *self.key.weight.shape))

    def write_segment(
        self, state: Sums, seen: Projections, features: TokenFeatures, segment: Segment
    ) -> Sums:
        rates = self.rate(seen.x).sigmoid() * segment.real[..., None]
        keys = F.normalize(self.key(seen.x), dim=-1) * rates
        return Sums(state.matrix + keys.mT @ seen.x)

    def recall(self, state: Sums, x: Tensor, q: Tensor, features: TokenFeatures) -> Tensor:
        recalled = self.query(x) @ state.matrix
        return self.out(F.rms_norm(recalled, recalled.shape[-1:], eps=1e-6))
