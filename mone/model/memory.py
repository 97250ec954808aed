"""One layer's memory, as in the paper. With x the layer's normed input, for each head:

    query, key   RoPE(normalize(silu(scale * projection(x) + shift)))
    value        silu(projection(x))
    rates        softplus(linear(x)), one for each token and matrix
    momentum     the segment's mean of sigmoid(linear(x))
    write        one step of gradient descent per segment, on the loss -valueᵀ M(key)
    read         gate * silu(linear(x)) * RMSNorm(M(query))
    entry        the k and v projections of a read, which the attention sees beside the token's own

Each projection is the attention's frozen one with LoRA. `mone.ops` has the fast-weight network M
and its gradient step. B is the batch, T a segment's tokens, H the heads and D their width.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from mone import ops
from mone.model.adapters import AdaptedAttention, Adapters, Attention, Projections
from mone.model.kind import AttendedMemory
from mone.model.segments import Segment, TokenFeatures
from mone.schema.model import MemoryKeys

SILU_IS_ONE = 1.2784645  # the bias at which a token's gate starts as 1


class FastWeights(NamedTuple):
    weights: Tensor  # [B, H, 3, D, D]: W_in, W_gate and W_out
    velocity: Tensor


class Update(NamedTuple):
    """What one segment writes."""

    keys: Tensor  # [B, T, H, D]
    values: Tensor  # [B, T, H, D]
    rates: Tensor  # [B, T, H, 3]
    momentum: Tensor  # [B, H]


class LayerMemory(AttendedMemory):
    """The trained weights of one layer's memory. The fast weights are passed in and out."""

    def __init__(self, attention: Attention, settings: MemoryKeys) -> None:
        super().__init__(attention, settings)
        self.attention_head = attention.head_dim
        hidden, heads = self.hidden, settings.heads
        if hidden % heads:
            raise UserError(
                f"memory.heads={heads} does not divide the backbone's width of {hidden}.",
                "Choose a number that does.",
            )
        dim = hidden // heads
        self.start = nn.Parameter(torch.randn(heads, 3, dim, dim) / math.sqrt(dim))  # unwritten
        self.q_scale = nn.Parameter(torch.ones(hidden))
        self.k_scale = nn.Parameter(torch.ones(hidden))
        self.q_shift = nn.Parameter(torch.zeros(hidden))
        self.k_shift = nn.Parameter(torch.zeros(hidden))
        self.gate = nn.Parameter(torch.ones(hidden))
        self.rate = _constant(hidden, 3 * heads, 0.0)
        self.momentum = _constant(hidden, heads, 0.0) if settings.momentum else None
        self.token_gate = _constant(hidden, heads, SILU_IS_ONE) if settings.token_gate else None
        self.own = Adapters(settings)  # LoRA for the memory's queries, keys and values
        self.entries = Adapters(settings)  # LoRA for the entries' keys and values
        if settings.own_adapters:
            self.own.adapt(attention, ("q_proj", "k_proj", "v_proj"), width=hidden)
            self.entries.adapt(attention, ("k_proj", "v_proj"))

    def unwritten(self, batch: int) -> FastWeights:
        weights = self.start.expand(batch, -1, -1, -1, -1)
        return FastWeights(weights, velocity=torch.zeros_like(weights))

    def queries(self, x: Tensor, q: Tensor, features: TokenFeatures) -> Tensor:
        """Return [B, T, H, D], from x [B, T, hidden] and the attention's projection of it."""
        q = self.own.added_to(self._widened(q), "q_proj", x)
        return self._address(torch.addcmul(self.q_shift, q, self.q_scale), features)

    def keys(self, x: Tensor, k: Tensor, features: TokenFeatures) -> Tensor:
        k = self.own.added_to(self._widened(k), "k_proj", x)
        return self._address(torch.addcmul(self.k_shift, k, self.k_scale), features)

    def _address(self, scaled: Tensor, features: TokenFeatures) -> Tensor:
        unit = F.normalize(self._by_head(F.silu(scaled)), dim=-1)
        return features.rotated(unit) if self.settings.rope else unit

    def values(self, x: Tensor, v: Tensor, features: TokenFeatures) -> Tensor:
        v = self.own.added_to(self._widened(v), "v_proj", features.value_input(x))
        return self._by_head(F.silu(v))

    def update(self, projections: Projections, features: TokenFeatures, real: Tensor) -> Update:
        """Return what a segment writes. `real` [B, T] is false on padding, which writes nothing."""
        x, k, v = projections
        keys = self.keys(x, k, features)
        values = self.values(x, v, features)
        rates = self._by_head(F.softplus(self.rate(x).to(keys.dtype)) * real[..., None])
        if self.momentum is None:
            momentum = rates.new_zeros(*real.shape[:-1], self.settings.heads)
        else:
            by_token = self.momentum(x).to(keys.dtype).sigmoid() * real[..., None]
            momentum = by_token.sum(-2) / real.sum(-1, keepdim=True).clamp(min=1)
        return Update(keys, values, rates, momentum)

    def write(self, state: FastWeights, update: Update, segment: Segment) -> FastWeights:
        weights, velocity = ops.write(
            state.weights,
            state.velocity,
            k=update.keys,
            v=update.values,
            rates=update.rates,
            momentum=update.momentum,
            renormalize=self.settings.renormalize,
            renormalize_output=self.settings.renormalize_output,
        )
        # A row whose text has ended has no rates and no momentum, so only its velocity would move.
        return FastWeights(weights, torch.where(segment.has_text, velocity, state.velocity))

    def write_segment(
        self, state: FastWeights, seen: Projections, features: TokenFeatures, segment: Segment
    ) -> FastWeights:
        return self.write(state, self.update(seen, features, segment.real), segment)

    def recall(self, state: FastWeights, x: Tensor, q: Tensor, features: TokenFeatures) -> Tensor:
        return self.read(state.weights, x, q, features)

    def read(self, weights: Tensor, x: Tensor, q: Tensor, features: TokenFeatures) -> Tensor:
        """Return what each token recalls, [B, T, hidden]."""
        recalled = ops.read(weights, self.queries(x, q, features))
        recalled = F.rms_norm(recalled, recalled.shape[-1:], eps=1e-6)
        if self.token_gate is not None:
            recalled = recalled * F.silu(self.token_gate(x))[..., None]
        return self.gate * recalled.flatten(2)

    def entry(self, recalled: Tensor, attention: AdaptedAttention) -> tuple[Tensor, Tensor]:
        """Return the further key and value that each token gives the attention."""
        key = self.entries(attention.frozen, "k_proj", recalled)
        value = self.entries(attention.frozen, "v_proj", recalled)
        return key, value

    def _widened(self, x: Tensor) -> Tensor:
        """Repeat grouped heads up to the hidden width, so that each meets its own queries."""
        if x.shape[-1] == self.hidden:
            return x
        heads = x.unflatten(-1, (-1, self.attention_head))
        wide = heads.repeat_interleave(math.ceil(self.hidden / x.shape[-1]), -2)
        return wide.flatten(-2)[..., : self.hidden]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.settings.heads, -1))


def _constant(inputs: int, outputs: int, bias: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer
