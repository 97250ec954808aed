"""Sliding-window linear attention: each token writes the last few key-value pairs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from common.errors import UserError
from proteus.ops import fla
from proteus.ops.arguments import require_state
from proteus.ops.cpp import step
from proteus.ops.cpp.matrix import recur
from proteus.ops.draw import Draw
from proteus.ops.layout import LAYOUTS, PLAIN, BlockLayout
from proteus.ops.matrix import chunked_sum, mask_keys, outer, read, update
from proteus.ops.rule import Rule, nonzero_coordinates


class SWLAState(NamedTuple):
    memory: Tensor  # [B, H, K, V]
    keys: Tensor  # [B, c - 1, H, K], oldest first; not masked, as a later token may open more
    values: Tensor  # [B, c - 1, H, V]


class SWLA(Rule):
    fused = ("cpp", "fla")
    has_cpp_step = True
    gates = ("log_decay",)
    layouts = LAYOUTS

    def check(self, inputs: dict[str, Tensor], state: SWLAState | None) -> None:
        if (window := inputs["window"]).ndim != 4 or not window.shape[3]:
            raise UserError(f"window is {list(window.shape)}.", "Give [B, T, H, c], with c ≥ 1.")
        if state is not None:
            (batch, _, heads, key_dim), value_dim = inputs["k"].shape, inputs["v"].shape[3]
            past = (batch, window.shape[3] - 1, heads)
            shapes = {
                "memory": (batch, heads, key_dim, value_dim),
                "keys": (*past, key_dim),
                "values": (*past, value_dim),
            }
            require_state(state, shapes, SWLAState)

    def written(self, state: SWLAState) -> Tensor:
        return nonzero_coordinates(state.memory.mT)

    def start(self, inputs: dict[str, Tensor]) -> SWLAState:
        k, value_dim, past = inputs["k"], inputs["v"].shape[-1], inputs["window"].shape[-1] - 1
        batch, _, heads, key_dim = k.shape
        return SWLAState(
            k.new_zeros(batch, heads, key_dim, value_dim),
            k.new_zeros(batch, past, heads, key_dim),
            k.new_zeros(batch, past, heads, value_dim),
        )

    def step(
        self,
        state: SWLAState,
        mask: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        window: Tensor,
    ) -> tuple[Tensor, SWLAState]:
        keys = torch.cat([state.keys, k[:, None]], 1)
        values = torch.cat([state.values, v[:, None]], 1)
        weights = window.flip(-1).mT[..., None]  # [B, c, H, 1], oldest first
        memory = update(state.memory, mask, log_decay, outer(keys, weights * values).sum(1))
        return read(memory, mask, q), SWLAState(memory, keys[:, 1:], values[:, 1:])

    def chunked(
        self, state: SWLAState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, SWLAState]:
        return self._windowed(chunked_sum, state, mask, **inputs)

    def cpp(
        self, _: torch.dtype, state: SWLAState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, SWLAState]:
        return self._windowed(
            partial(_pair_by_pair, partial(recur, mask=mask)), state, None, **inputs
        )

    def cpp_step(
        self,
        state: SWLAState,
        mask: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        window: Tensor,
    ) -> tuple[Tensor, SWLAState]:
        if not isinstance(state, SWLAState):
            raise step.Unfit
        past = state.keys, state.values
        output, *after = step.matrix(state.memory, mask, q, k, v, log_decay, window, past=past)
        return output, SWLAState(*after)

    def fla(
        self, dtype: torch.dtype, state: SWLAState, mask: Tensor | None, **inputs: Tensor
    ) -> tuple[Tensor, SWLAState]:
        return self._windowed(
            partial(_pair_by_pair, partial(fla.retnet, dtype=dtype)), state, mask, **inputs
        )

    def _windowed(
        self,
        decayed_sum: Callable[..., tuple[Tensor, Tensor]],
        state: SWLAState,
        mask: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        window: Tensor,
    ) -> tuple[Tensor, SWLAState]:
        length, past = k.shape[1], state.keys.shape[1]

        def earlier(before: Tensor, x: Tensor, back: int) -> Tensor:
            return torch.cat([before[:, past - back :], x], 1)[:, :length] if back else x

        writes = [
            (
                mask_keys(earlier(state.keys, k, back), mask),
                earlier(state.values, v, back) * weight[..., None],
            )
            for back, weight in enumerate(window.unbind(-1))
        ]
        output, memory = decayed_sum(state.memory, q, writes, log_decay)
        keys, values = (
            torch.cat([before[:, length:], x[:, max(0, length - past) :]], 1)
            for before, x in ((state.keys, k), (state.values, v))
        )
        return output, SWLAState(memory, keys, values)

    def by_coordinate(self, state: SWLAState) -> Tensor:
        return state.memory.mT

    def by_value(self, state: SWLAState) -> Tensor:
        return state.memory.transpose(1, 2)

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        window = draw.vectors(3).sigmoid()
        return draw.qkv() | {"log_decay": draw.gate(3).log(), "window": window}, {}


def _pair_by_pair(
    retnet: Callable[..., tuple[Tensor, Tensor]],
    memory: Tensor,
    q: Tensor,
    writes: list[tuple[Tensor, Tensor]],
    log_decay: Tensor,
) -> tuple[Tensor, Tensor]:
    """By linearity, sum one RetNet for each window position. The first carries the state."""
    starts = [memory, *[torch.zeros_like(memory)] * (len(writes) - 1)]
    results = [
        retnet(start, q=q, k=k, v=v, log_decay=log_decay)
        for start, (k, v) in zip(starts, writes, strict=True)
    ]
    outputs, states = zip(*results, strict=True)
    return sum(outputs[1:], outputs[0]), sum(states[1:], states[0])


def swla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    window: Tensor,
    mask: Tensor | None = None,
    state: SWLAState | None = None,
    kernel: str = "auto",
    layout: BlockLayout = PLAIN,
) -> tuple[Tensor, SWLAState]:
    """S = a S + Σ_j window[t, j] k[t-j] v[t-j]ᵀ and y = Sᵀq, on the rows that are open at t.

    `window` is [B, T, H, c]; the paper has c = 2.
    """
    return SWLA()(mask, state, kernel, layout, q=q, k=k, v=v, log_decay=log_decay, window=window)
