"""Sliding-window linear attention: each token writes the last few key-value pairs."""

from typing import NamedTuple

import torch
from torch import Tensor

from proteus.ops.matrix import chunked_sum, mask_keys, outer, read, update
from proteus.ops.rule import Draw, Rule


class SWLAState(NamedTuple):
    memory: Tensor  # [B, H, K, V]
    keys: Tensor  # [B, c - 1, H, K], oldest first; not masked, as a later token may open more
    values: Tensor  # [B, c - 1, H, V]


class SWLA(Rule):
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
        self,
        state: SWLAState,
        mask: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        window: Tensor,
    ) -> tuple[Tensor, SWLAState]:
        length, past = k.shape[1], state.keys.shape[1]
        keys, values = torch.cat([state.keys, k], 1), torch.cat([state.values, v], 1)
        writes = [
            (
                mask_keys(keys.narrow(1, past - back, length), mask),
                values.narrow(1, past - back, length) * weight[..., None],
            )
            for back, weight in enumerate(window.unbind(-1))
        ]
        output, memory = chunked_sum(state.memory, q, writes, log_decay)
        # Copies, since a view would keep the whole sequence alive in the cache.
        return output, SWLAState(memory, keys[:, length:].clone(), values[:, length:].clone())

    def by_coordinate(self, state: SWLAState) -> Tensor:
        return state.memory.mT

    @classmethod
    def example(cls, draw: Draw) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        window = draw.vectors(3).sigmoid()
        return draw.qkv() | {"log_decay": draw.gate(3).log(), "window": window}, {}


def swla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    window: Tensor,
    mask: Tensor | None = None,
    state: SWLAState | None = None,
    kernel: str = "auto",
) -> tuple[Tensor, SWLAState]:
    """S = a S + Σ_j window[t, j] k[t-j] v[t-j]ᵀ and y = Sᵀq, on the rows that are open at t.

    `window` is [B, T, H, c]; the paper has c = 2.
    """
    return SWLA()(mask, state, kernel, q=q, k=k, v=v, log_decay=log_decay, window=window)
