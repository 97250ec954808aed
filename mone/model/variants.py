"""Variants of the layer that are not in the paper.

    memory.key_lags             some heads are addressed by an earlier token's embedding
    memory.blocks               hidden units open block by block, on Proteus' schedule
    memory.own_adapters=false   the entries use the attention's adapters
    memory.token_values         values come from embeddings: see `TokenFeatures.value_input`

`memory.overlap` is in `segments`, and `memory.earlier_entries` is in `attention`.
"""

from bisect import bisect_left, bisect_right

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.base.schedule import Schedule
from common.errors import UserError
from mone.model.adapters import AdaptedAttention, Attention
from mone.model.kind import AttendedMemory
from mone.model.memory import FastWeights, LayerMemory, Update
from mone.model.segments import Segment, TokenFeatures
from mone.schema.model import MemoryKeys


class VariantMemory(LayerMemory):
    def __init__(self, attention: Attention, settings: MemoryKeys) -> None:
        super().__init__(attention, settings)
        if settings.blocks > (units := self.start.shape[-1]):
            raise UserError(
                f"memory.blocks={settings.blocks} is more than a head's {units} hidden units.",
                "Use fewer blocks, or fewer memory.heads.",
            )
        schedule = Schedule("uniform", settings.blocks, settings.horizon or settings.blocks)
        self.openings = schedule.openings(units)  # for each hidden unit, the segment that opens it

    def queries(self, x: Tensor, q: Tensor, features: TokenFeatures) -> Tensor:
        # A read predicts the next token, so it looks back one token less.
        return self._with_lags(super().queries(x, q, features), features, sooner=1)

    def keys(self, x: Tensor, k: Tensor, features: TokenFeatures) -> Tensor:
        return self._with_lags(super().keys(x, k, features), features, sooner=0)

    def _with_lags(self, addresses: Tensor, features: TokenFeatures, sooner: int) -> Tensor:
        """Replace each lagged head of `addresses` [..., T, H, D] by the word `lag` tokens back."""
        if not (lags := self.settings.key_lags):
            return addresses
        assert features.words is not None, "With key_lags, a forward pass needs `words`."
        words = F.normalize(self._by_head(features.words), dim=-1).to(addresses.dtype)
        end = words.shape[-3] + sooner  # while decoding, the words also cover the cached tokens
        wanted = slice(end - addresses.shape[-3], end)
        heads = [
            F.pad(word, (0, 0, lag, 0))[..., wanted, :] if lag else learned
            for lag, learned, word in zip(lags, addresses.unbind(-2), words.unbind(-2), strict=True)
        ]
        return torch.stack(heads, -2)

    def unwritten(self, batch: int) -> FastWeights:
        state = super().unwritten(batch)
        if self.settings.blocks == 1:
            return state
        return state._replace(weights=self._opened_by(1).expand_as(state.weights))

    def write(self, state: FastWeights, update: Update, segment: Segment) -> FastWeights:
        if segment.number > 1 and segment.number in self.openings:
            opened = segment.has_text * self._opened_by(segment.number)
            state = state._replace(weights=state.weights + opened)
        return super().write(state, update, segment)

    def _opened_by(self, number: int) -> Tensor:
        """Return the initial weights of the hidden units that a segment opens, and 0 elsewhere.

        A unit whose weights are all zero is locked: it adds nothing to a read or to a row's norm,
        and has no gradient. So neither the ops nor a memory file need a mask.
        """
        first, end = bisect_left(self.openings, number), bisect_right(self.openings, number)
        units = torch.arange(len(self.openings), device=self.start.device)
        rows = ((first <= units) & (units < end))[:, None].expand(-1, len(units))
        return self.start * torch.stack([rows, rows, rows.T])

    def entry(self, recalled: Tensor, attention: AdaptedAttention) -> tuple[Tensor, Tensor]:
        if self.settings.own_adapters:
            return super().entry(recalled, attention)
        return AttendedMemory.entry(self, recalled, attention)


class Embeddings(nn.Module):
    """The tokens' input embeddings, [..., T, hidden], or None unless a variant needs them."""

    mean: Tensor | None

    def __init__(self, table: nn.Embedding, settings: MemoryKeys) -> None:
        super().__init__()
        self.embed = table.forward  # not a submodule, since the backbone owns it
        self.for_values = settings.token_values
        mean = table.weight.mean(0) if settings.key_lags else None
        self.register_buffer("mean", mean, persistent=False)

    def words(self, tokens: Tensor, real: Tensor | None = None) -> Tensor | None:
        """Return what lagged heads are addressed by: the centred embeddings, zero on padding."""
        if self.mean is None:
            return None
        centred = self.embed(tokens) - self.mean
        return centred if real is None else centred * real[..., None]

    def normed(self, tokens: Tensor) -> Tensor | None:
        """Return what the values are computed from with `memory.token_values`."""
        if not self.for_values:
            return None
        x = self.embed(tokens)
        return F.rms_norm(x, x.shape[-1:])
