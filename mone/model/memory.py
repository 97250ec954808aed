"""One layer's memory: the keys, values, queries, rates and gates of its fast weights."""

import math
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from mone import ops
from mone.model.adapters import PROJECTIONS, Adapters
from mone.model.lags import with_lagged_heads
from mone.model.settings import MemorySettings

__all__ = ["PROJECTIONS", "Adapters", "FastWeights", "LayerMemory"]

Rotary = tuple[Tensor, Tensor]  # the backbone's cosines and sines, each [..., T, K]
SILU_IS_ONE = 1.2784645
NARROWEST = 4  # a rotary pair for the constant of the start values, and one for addresses


class FastWeights(NamedTuple):
    weights: Tensor  # [B, H, 3, D, D]
    velocity: Tensor


class LayerMemory(nn.Module):
    """Turns a layer's projections into writes and reads. The fast weights are passed in and out."""

    def __init__(self, attention: Any, settings: MemorySettings) -> None:
        super().__init__()
        hidden, heads = attention.q_proj.in_features, settings.heads
        if hidden % heads:
            raise UserError(
                f"memory.heads={heads} does not divide the backbone's width of {hidden}.",
                "Choose a number that does.",
            )
        self.settings, self.hidden, self.attention_head = settings, hidden, attention.head_dim
        dim = hidden // heads
        if dim < NARROWEST and settings.init in ("backbone", "answers"):
            raise UserError(
                f"memory.heads={heads} leaves a head {dim} channels, and it needs {NARROWEST}.",
                "Use fewer memory.heads.",
            )
        if settings.blocks > dim:
            raise UserError(
                f"memory.blocks={settings.blocks} is more than a head's {dim} hidden units.",
                "Use fewer blocks, or fewer memory.heads.",
            )
        self.openings = settings.schedule().openings(dim)
        self.start = nn.Parameter(torch.randn(heads, 3, dim, dim) / math.sqrt(dim))
        self.q_scale, self.k_scale = (nn.Parameter(torch.ones(hidden)) for _ in range(2))
        self.q_shift, self.k_shift = (nn.Parameter(torch.zeros(hidden)) for _ in range(2))
        self.gate = nn.Parameter(torch.full((hidden,), float(settings.start_gate)))
        rate, momentum = settings.start_rate, settings.start_momentum
        self.rate = _constant(hidden, 3 * heads, rate + math.log(-math.expm1(-rate)))
        self.momentum = None
        if settings.momentum:
            self.momentum = _constant(hidden, heads, math.log(momentum / (1 - momentum)))
        self.token_gate = _constant(hidden, heads, SILU_IS_ONE) if settings.token_gate else None
        self.own = self.entries = None
        if settings.own_adapters:
            self.own = Adapters(attention, settings, ("q_proj", "k_proj", "v_proj"), hidden)
            self.entries = Adapters(attention, settings, ("k_proj", "v_proj"))

    def unwritten(self, batch: int) -> FastWeights:
        first = self._opened_by(1) if self.settings.blocks > 1 else self.start
        weights = first.expand(batch, -1, -1, -1, -1)
        return FastWeights(weights, torch.zeros_like(weights))

    @torch.no_grad()
    def standardize(self, q: Tensor, k: Tensor) -> None:
        """Set the scales and shifts from typical q and k projections [N, ...].

        A pretrained model's have large constant channels, which make all keys look alike.
        """
        for x, scale, shift in ((q, self.q_scale, self.q_shift), (k, self.k_scale, self.k_shift)):
            std, mean = torch.std_mean(self._widen(x), 0)
            scale.copy_(1 / std.clamp(min=1e-3))
            shift.copy_(-mean * scale)

    def address(
        self, name: str, projected: Tensor, x: Tensor | None, rotary: Rotary | None
    ) -> Tensor:
        """Return the unit queries or keys [..., T, H, D] for the attention's projection `name`."""
        is_query = name == "q_proj"
        scale, shift = (self.q_scale, self.q_shift) if is_query else (self.k_scale, self.k_shift)
        active = F.silu(torch.addcmul(shift, self._with_own_adapter(name, projected, x), scale))
        unit = F.normalize(self._heads(active), dim=-1)
        if not self.settings.rope:
            return unit
        assert rotary is not None, "With rope, a forward pass needs `rotary`."
        return _rotated(unit, *rotary)

    def read(
        self,
        weights: Tensor,
        q: Tensor,
        words: Tensor | None = None,
        x: Tensor | None = None,
        rotary: Rotary | None = None,
    ) -> Tensor:
        """Return one memory entry per token, [B, T, hidden], from the q projection.

        Args:
            words: for `key_lags`, `MoNe.words` of the text up to and with these tokens.
            x: the layer's normed input, for `own_adapters` and `token_gate`.
        """
        q = self.address("q_proj", q, x, rotary)
        if lags := self.settings.key_lags:
            q = with_lagged_heads(q, words, lags, sooner=1)
        recalled = ops.read(weights, q)
        recalled = F.rms_norm(recalled, recalled.shape[-1:], eps=1e-6)
        if self.token_gate is not None:
            recalled = recalled * F.silu(self.token_gate(x))[..., None]
        return self.gate * recalled.flatten(2)

    def write(
        self,
        state: FastWeights,
        real: Tensor,
        live: Tensor,
        x: Tensor,
        k: Tensor,
        v: Tensor,
        words: Tensor | None = None,
        before: int = 0,
        rotary: Rotary | None = None,
        embedded: Tensor | None = None,
    ) -> tuple[FastWeights, Tensor]:
        """Write segments in turn.

        Args:
            real: bool [B, S, T].
            live: bool [B, S]: which segments have a real token. Others write nothing.
            x, k, v: [B, S, T, ...]: the layer's normed input, and its k and v projections.
            words: the same shape, for `key_lags`.
            before: the segments written so far, for `blocks`.
            embedded: for `token_values`, what `v` was projected from in place of `x`.

        Returns:
            The new state, and each row's sum over its tokens of the mean log rate, [B].
        """
        k = self.address("k_proj", k, x, rotary)
        v = self._with_own_adapter("v_proj", v, x if embedded is None else embedded)
        v = self._heads(F.silu(v))
        if lags := self.settings.key_lags:
            k = with_lagged_heads(k, words, lags, sooner=0)
        rates = F.softplus(self.rate(x).to(k.dtype))
        log_rates = ((rates + 1e-6).log().mean(-1) * real).sum((1, 2))
        rates = (rates * real[..., None]).unflatten(-1, (-1, 3))
        if self.momentum is None:
            momentum = rates.new_zeros(*real.shape[:2], self.settings.heads)
        else:
            by_token = self.momentum(x).to(k.dtype).sigmoid() * real[..., None]
            momentum = by_token.sum(2) / real.sum(2, keepdim=True).clamp(min=1)
        norms = self.settings.renormalize, self.settings.renormalize_output
        live = live.to(k.device)[..., None, None, None, None]
        segments = zip(*(t.unbind(1) for t in (k, v, rates, momentum, live)), strict=True)
        for number, (keys, values, its_rates, its_momentum, rows) in enumerate(
            segments, before + 1
        ):
            weights = state.weights
            if number > 1 and number in self.openings:
                weights = weights + rows * self._opened_by(number)
            weights, velocity = ops.write(
                weights, state.velocity, keys, values, its_rates, its_momentum, *norms
            )
            # A segment of padding has no rates and no momentum, so it leaves the weights alone.
            state = FastWeights(weights, torch.where(rows, velocity, state.velocity))
        return state, log_rates

    forward = write  # which `functional_call` runs

    def _opened_by(self, segment: int) -> Tensor:
        """Return the initial weights of the hidden units that this segment opens, and 0 elsewhere.

        A unit whose weights are all zero is locked: it adds nothing to a read or to a row's norm,
        and has no gradient. So neither the ops nor a memory file need a mask.
        """
        first, end = bisect_left(self.openings, segment), bisect_right(self.openings, segment)
        units = torch.arange(len(self.openings), device=self.start.device)
        rows = ((first <= units) & (units < end))[:, None].expand(-1, len(units))
        return self.start * torch.stack([rows, rows, rows.T])

    def _with_own_adapter(self, name: str, projected: Tensor, x: Tensor | None) -> Tensor:
        if self.own is None:
            return self._widen(projected)
        assert x is not None, "With own_adapters, a forward pass needs `x`."
        return self.own.added_to(self._widen(projected), name, x)

    def _widen(self, x: Tensor) -> Tensor:
        """Repeat grouped heads up to the hidden width, so that each meets its own queries."""
        if x.shape[-1] == self.hidden:
            return x
        heads = x.unflatten(-1, (-1, self.attention_head))
        wide = heads.repeat_interleave(math.ceil(self.hidden / x.shape[-1]), -2)
        return wide.flatten(-2)[..., : self.hidden]

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.settings.heads, -1))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn x [..., T, H, D]. A wider head than the attention's repeats the frequencies."""
    half = x.shape[-1] // 2
    repeats = math.ceil(half / cos.shape[-1])  # each holds its frequencies twice
    cos, sin = (t.tile(repeats)[..., None, :half].to(x.dtype) for t in (cos, sin))
    first, second, odd = x.split([half, half, x.shape[-1] % 2], -1)
    turned = (first * cos).addcmul(second, sin, value=-1), (second * cos).addcmul(first, sin)
    return torch.cat([*turned, odd], -1)


def _constant(inputs: int, outputs: int, bias: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer
