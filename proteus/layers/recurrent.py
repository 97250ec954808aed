"""The layer around a memory rule."""

from abc import abstractmethod
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.base.schedule import Schedule
from common.errors import UserError
from proteus.config import ProteusConfig
from proteus.layers.mixer import Mixer, Tokens
from proteus.layers.openings import LearnedOpenings
from proteus.layers.parts import CausalConv, Projection, RMSNorm, TwinProjection, at_least_float32
from proteus.ops.cpp import step
from proteus.ops.layout import PLAIN, BlockLayout, open_scale
from proteus.ops.state import group_rows, merge_rows, select_rows

UNIT_EPS = 1e-12


class RecurrentState(NamedTuple):
    conv: Tensor | None
    memory: Any


class RecurrentMixer(Mixer):
    """Projections, a short convolution, SiLU, unit q and k, the rule, a gated norm, a projection.

    A subclass adds its gates and calls its rule in `recur`. It never sees padding.
    """

    memory_width: int
    key_lifetime = 0  # how many later tokens write a key again, each under its own mask

    def __init__(self, config: ProteusConfig, key_dim: int | None = None) -> None:
        super().__init__()
        self.config = config
        self.key_dim = self.memory_width = key_dim or config.head_dim * config.memory_expansion
        hidden, keys = config.hidden_size, config.num_heads * self.key_dim
        values = config.num_heads * config.value_dim
        self.widths = [keys, keys, values]
        # As a lookup, a query matches the key that follows its own token, and finds what came next.
        twins, look_back = (keys, slice(keys, 2 * keys)) if config.start_as_lookup else (0, None)
        self.qkv_proj = TwinProjection(config, hidden, sum(self.widths), twins)
        self.conv = CausalConv(sum(self.widths), config.conv_size, look_back)
        self.gate_proj = Projection(config, hidden, values)
        self.norm = RMSNorm(config.value_dim, config.rms_norm_eps)
        self.o_proj = Projection(config, values, hidden, to_residual=True)
        self.openings: LearnedOpenings | None = None

    def block_width(self, schedule: Schedule) -> int:
        if schedule.axis == "keys":
            return self.memory_width
        return self.config.value_dim if schedule.axis == "values" else self.config.num_heads

    def learn_openings(self, schedule: Schedule) -> None:
        if (schedule.axis, schedule.renormalize) != PLAIN:
            raise UserError(
                "schedule=learned opens blocks of keys, and does not renormalize them.",
                "Leave out schedule.axis and schedule.renormalize, or choose another schedule.",
            )
        self.openings = LearnedOpenings(schedule, self.memory_width)

    def mask(self, position: Tensor, schedule: Schedule) -> Tensor:
        """Return what is open outside training: position [..., T] -> bool [..., T, width]."""
        if self.openings is None:
            return schedule.mask(position, self.block_width(schedule))
        return self.openings.mask(position, schedule)

    @abstractmethod
    def recur(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any) -> tuple[Tensor, Any]:
        """Call the rule, with gates made from x [B, T, hidden].

        `run` holds `mask`, `state`, `kernel`, and `layout` unless it is the plain one, to pass on.
        """

    def recur_softly(
        self, gate: Tensor, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **run: Any
    ) -> tuple[Tensor, Any]:
        """`recur`, with the memory's coordinates scaled by `gate` [B or 1, T, 1, width]."""
        return self.recur(x, q, k * gate, v, **run)

    def mixing_flops(self, context: int) -> float:
        """One write and one read of a K x V matrix per head, as in the token-by-token form."""
        return 4 * self.key_dim * self.config.value_dim * self.config.num_heads

    def forward(self, x: Tensor, tokens: Tokens, state: Any) -> tuple[Tensor, Any]:
        y, state = self.read(x, tokens, state)
        return self.o_proj(y.flatten(2) * F.silu(self.gate_proj(x))), state

    def read(
        self, x: Tensor, tokens: Tokens, state: RecurrentState | None
    ) -> tuple[Tensor, RecurrentState]:
        """Return the memory's normalized output [B, T, H, V], in which a locked head is zero."""
        state, schedule = state or RecurrentState(None, None), tokens.schedule
        y, state = (self._mix if tokens.real is None else self._mix_padded)(x, tokens, state)
        y = self.norm(y)
        if schedule.axis == "heads" and schedule.blocks > 1:
            # After the norm, which would undo any scaling of a head.
            scale = open_scale(self.mask(tokens.position, schedule), schedule.renormalize, y.dtype)
            y = y * scale[..., None]
        return y, state

    def _mix(
        self, x: Tensor, tokens: Tokens, state: RecurrentState
    ) -> tuple[Tensor, RecurrentState]:
        qkv, conv = self.qkv_proj(x), state.conv
        if x.shape[1] > 0:
            qkv, conv = self.conv(qkv, conv)
        elif conv is None:
            conv = qkv.new_zeros(len(x), self.config.conv_size - 1, qkv.shape[-1])
        q, k, v = self._activated(qkv)
        if not self.config.write:
            k = k * 0
        recur, mask = self.recur, None
        if self.openings is not None and self.training:
            gate = self.openings.gate(tokens.position + self.key_lifetime, tokens.schedule)
            mask = self.openings.gate(tokens.position, tokens.schedule) > 0
            recur = partial(self.recur_softly, gate[:, :, None])
        elif tokens.schedule.blocks > 1:
            mask = self.mask(tokens.position, tokens.schedule)
            if (layout := BlockLayout(tokens.schedule.axis, tokens.schedule.renormalize)) != PLAIN:
                recur = partial(recur, layout=layout)
        y, memory = recur(x, q, k, v, mask=mask, state=state.memory, kernel=self.config.kernel)
        return y, RecurrentState(conv, memory)

    def _activated(self, qkv: Tensor) -> list[Tensor]:
        """[B, T, all widths] -> q and k of length 1, and v, as [B, T, H, ...]."""
        heads = self.widths[0] // self.key_dim
        if step.takes(qkv):
            with suppress(step.Unfit):
                return step.activate(qkv, heads, self.key_dim, self.widths[2] // heads, UNIT_EPS)
        q, k, v = (part.unflatten(-1, (heads, -1)) for part in F.silu(qkv).split(self.widths, -1))
        return [_unit(q), _unit(k), v]

    def _mix_padded(
        self, x: Tensor, tokens: Tokens, state: RecurrentState
    ) -> tuple[Tensor, RecurrentState]:
        """Run the real tokens alone, in groups of rows that have equally many.

        So padding, wherever it stands, leaves every state alone: the convolution's, SWLA's
        window and Titans' place in its chunk too.
        """
        assert tokens.real is not None
        groups, results = group_rows(tokens.real.sum(1)), []
        for rows in groups:
            real = tokens.real[rows]
            shape = (len(rows), int(real[0].sum()))
            packed = Tokens(tokens.position[rows][real].view(shape), None, tokens.schedule)
            y, after = self._mix(
                x[rows][real].unflatten(0, shape), packed, select_rows(state, rows)
            )
            spread = y.new_zeros(*real.shape, *y.shape[2:]).index_put((real,), y.flatten(0, 1))
            results.append((spread, after))
        return merge_rows(results, groups)


def _unit(x: Tensor) -> Tensor:
    x = at_least_float32(x)
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + UNIT_EPS)
