"""One layer's trained parts: adapters on its projections, and what drives its fast weights."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from mone import ops
from mone.model.settings import MemorySettings

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


class FastWeights(NamedTuple):
    weights: Tensor  # [B, H, 3, D, D]
    velocity: Tensor


class Adapters(nn.Module):
    """LoRA on an attention module's four projections. It starts as no change."""

    def __init__(self, attention: Any, settings: MemorySettings) -> None:
        super().__init__()
        self.scale = settings.alpha / settings.rank
        self.down: Any = nn.ModuleDict()
        self.up: Any = nn.ModuleDict()
        for name in PROJECTIONS:
            frozen = getattr(attention, name)
            self.down[name] = nn.Linear(frozen.in_features, settings.rank, bias=False)
            self.up[name] = up = nn.Linear(settings.rank, frozen.out_features, bias=False)
            nn.init.zeros_(up.weight)

    def forward(self, attention: Any, name: str, x: Tensor) -> Tensor:
        frozen, up, down = getattr(attention, name), self.up[name], self.down[name]
        if _merging_pays(frozen, x):
            merged = torch.addmm(frozen.weight, up.weight, down.weight, alpha=self.scale)
            return F.linear(x, merged, frozen.bias)
        return torch.add(frozen(x), up(down(x)), alpha=self.scale)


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

    def read(self, weights: Tensor, q: Tensor, words: Tensor | None = None) -> Tensor:
        """Return one memory entry per token, [B, T, hidden], from the q projection.

        Args:
            words: for `key_lags`, `MoNe.words` of the text up to and with these tokens.
        """
        q = self._unit(q, self.q_scale, self.q_shift)
        # What is read at one token is to foretell the next, so it looks back one less.
        recalled = ops.read(weights, self._addressed(q, words, sooner=1))
        return self.gate * F.rms_norm(recalled, recalled.shape[-1:], eps=1e-6).flatten(2)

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
    ) -> tuple[FastWeights, Tensor]:
        """Write segments in turn.

        Args:
            real: bool [B, S, T].
            live: bool [B, S], on the CPU: which segments have a real token. Others write nothing.
            x, k, v: [B, S, T, ...]: the layer's normed input, and its k and v projections.
            words: the same shape, for `key_lags`.
            before: the segments written so far, for `blocks`.

        Returns:
            The new state, and each row's sum over its tokens of the mean log rate, [B].
        """
        k, v = self._unit(k, self.k_scale, self.k_shift), self._heads(F.silu(self._widen(v)))
        k = self._addressed(k, words, sooner=0)
        rates = F.softplus(self.rate(x).to(k.dtype))
        log_rates = ((rates + 1e-6).log().mean(-1) * real).sum((1, 2))
        rates = (rates * real[..., None]).unflatten(-1, (-1, 3))
        if self.momentum is None:
            momentum = rates.new_zeros(*real.shape[:2], self.settings.heads)
        else:
            by_token = self.momentum(x).to(k.dtype).sigmoid() * real[..., None]
            momentum = by_token.sum(2) / real.sum(2, keepdim=True).clamp(min=1)
        norms = self.settings.renormalize, self.settings.renormalize_output
        segments = zip(*(t.unbind(1) for t in (k, v, rates, momentum, live)), strict=True)
        for number, (keys, values, its_rates, its_momentum, rows) in enumerate(
            segments, before + 1
        ):
            weights = state.weights
            if number > 1 and number in self.openings:
                weights = weights + self._opened_by(number)
            written = ops.write(
                weights, state.velocity, keys, values, its_rates, its_momentum, *norms
            )
            if rows.all():
                state = FastWeights(*written)
            else:
                mask, pairs = (
                    rows.to(k.device).view(-1, 1, 1, 1, 1),
                    zip(written, state, strict=True),
                )
                state = FastWeights(*(torch.where(mask, *pair) for pair in pairs))
        return state, log_rates

    def _opened_by(self, segment: int) -> Tensor:
        """Return the start weights of the hidden units that this segment opens, and zero elsewhere.

        A unit whose weights are all zero is locked: it adds nothing to a read or to a row's norm,
        and has no gradient. So neither the ops nor a memory file need a mask.
        """
        units = self.start.new_tensor([opening == segment for opening in self.openings])
        rows = units[:, None].expand(-1, len(units))
        return self.start * torch.stack([rows, rows, rows.T])

    def _addressed(self, own: Tensor, words: Tensor | None, sooner: int) -> Tensor:
        """Give each head with a lag the word so far back, in place of `own` [..., T, H, D]."""
        if not (lags := self.settings.key_lags):
            return own
        assert words is not None, "With key_lags, a forward pass needs `words`."
        units, length = F.normalize(self._heads(words), dim=-1).to(own.dtype), own.shape[-3]
        heads = [
            F.pad(word, (0, 0, lag, 0))[..., sooner : word.shape[-2] + sooner, :][..., -length:, :]
            if lag
            else usual
            for lag, usual, word in zip(lags, own.unbind(-2), units.unbind(-2), strict=True)
        ]
        return torch.stack(heads, -2)

    def _unit(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return F.normalize(self._heads(F.silu(self._widen(x) * scale + shift)), dim=-1)

    def _widen(self, x: Tensor) -> Tensor:
        """Repeat grouped heads up to the hidden width, so that each meets its own queries."""
        if x.shape[-1] == self.hidden:
            return x
        heads = x.unflatten(-1, (-1, self.attention_head))
        wide = heads.repeat_interleave(math.ceil(self.hidden / x.shape[-1]), -2)
        return wide.flatten(-2)[..., : self.hidden]

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.settings.heads, -1))


def _merging_pays(frozen: nn.Linear, x: Tensor) -> bool:
    """For many tokens, adding an adapter to the weight takes fewer FLOPs than applying it.

    Not in training, where the whole weight would need a gradient, nor in 16 bits, which would round
    a small change away.
    """
    if torch.is_grad_enabled() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return False
    outputs, inputs = frozen.weight.shape
    tokens = x.numel() // inputs
    return frozen.weight.dtype == torch.float32 and tokens * (inputs + outputs) > inputs * outputs


def _constant(inputs: int, outputs: int, bias: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer
