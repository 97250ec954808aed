"""Decoding a small model's token on a CPU, where calling its modules costs more than their work.

A recurrent block runs as one C++ call on each side of its mixer's `recur`, and whatever holds for
the whole token is found once. Nothing is kept between tokens. A block that has been changed, such
as by a hook, an adapter or another dtype, is called as usual.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from proteus.config import ProteusConfig
from proteus.layers.block import Block
from proteus.layers.feedforward import MLP
from proteus.layers.mixer import Tokens
from proteus.layers.parts import CausalConv, Projection, RMSNorm, TwinProjection, unchanged
from proteus.layers.recurrent import UNIT_EPS, RecurrentMixer, RecurrentState
from proteus.ops.cpp.step import Unfit, address, doubles, run, takes
from proteus.ops.layout import PLAIN

# The most multiply-adds in the projection to q, k and v. A larger one is a matrix library's job.
MOST_WORK = 2**18
# The methods of a mixer that the kernels stand for.
REPLACED = ("forward", "read", "mask", "block_width", "_mix", "_activated")


class FusedToken:
    """One token's way through the blocks."""

    def __init__(self, config: ProteusConfig, tokens: Tokens) -> None:
        self.kernel, self.tokens = config.kernel, tokens
        self.masks: dict[int, Tensor] = {}

    def through(self, block: Block, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Return what `block` returns for x [B, 1, hidden]."""
        with suppress(Unfit):
            fused = _FusedBlock(block, x, state)
            normed, conv, q, k, v = fused.before_rule()
            options = {"mask": self._mask(fused.mixer), "kernel": self.kernel}
            read, memory = fused.mixer.recur(normed, q, k, v, state=state.memory, **options)
            return fused.after_rule(normed, read), RecurrentState(conv, memory)
        return block(x, self.tokens, state)

    def _mask(self, mixer: RecurrentMixer) -> Tensor | None:
        position, _, schedule = self.tokens
        if schedule.blocks == 1:
            return None
        if (width := mixer.memory_width) not in self.masks:
            self.masks[width] = mixer.mask(position, schedule)
        return self.masks[width]


def fused_token(config: ProteusConfig, x: Tensor, tokens: Tokens) -> FusedToken | None:
    """Return a `FusedToken`, if x [B, T, hidden] is one token that the kernels can take."""
    schedule = tokens.schedule
    is_plain = (schedule.axis, schedule.renormalize) == PLAIN and tokens.real is None
    return FusedToken(config, tokens) if takes(x) and is_plain and config.write else None


class _FusedBlock:
    """The arguments of a block's two kernels, whose structs in step.cpp list them.

    The constructor raises `Unfit` before anything has run. It reads `_modules` and the like, as
    `Module.__getattr__` would take longer than a projection.
    """

    def __init__(self, block: Any, x: Tensor, state: Any) -> None:
        mixer, mlp = _mixer_and_mlp(block)
        if type(state) is not RecurrentState or state.conv is None:
            raise Unfit
        (batch, _, hidden), channels = x.shape, sum(mixer.widths)
        if batch * hidden * channels > MOST_WORK:
            raise Unfit
        own, feed, norm = mixer._modules, mlp._modules, block._modules["norm"]
        keys, units = mixer.key_dim, mlp.width
        heads = mixer.widths[0] // keys
        values = mixer.widths[2] // heads
        (size,) = unchanged(own["conv"], CausalConv).kernel_size
        self.before = (
            address(x, (batch, 1, hidden)),
            address(state.conv, (batch, size - 1, channels)),
            _weight(norm, RMSNorm, hidden),
            _weight(own["qkv_proj"], TwinProjection, channels, hidden),
            _weight(own["conv"], CausalConv, channels, 1, size),
        )
        self.after = (
            _weight(own["norm"], RMSNorm, values),
            _weight(own["gate_proj"], Projection, heads * values, hidden),
            _weight(own["o_proj"], Projection, hidden, heads * values),
            _weight(feed["norm"], RMSNorm, hidden),
            _weight(feed["gate_proj"], Projection, units, hidden),
            _weight(feed["up_proj"], Projection, units, hidden),
            _weight(feed["down_proj"], Projection, hidden, units),
        )
        eps = doubles(norm.eps, own["norm"].eps, feed["norm"].eps, UNIT_EPS)
        self.sizes = batch, hidden, heads, keys, values, size - 1, units, *eps
        self.key_shape, self.value_shape = (batch, 1, heads, keys), (batch, 1, heads, values)
        self.mixer, self.x, self.past = mixer, x, state.conv

    def before_rule(self) -> list[Tensor]:
        """Return the normalized x, the convolution's next state, q, k and v."""
        q = self.x.new_empty(self.key_shape)
        qkv = q, torch.empty_like(q), q.new_empty(self.value_shape)
        results = [torch.empty_like(self.x), torch.empty_like(self.past), *qkv]
        run("before_rule", *self.sizes, *self.before, *map(Tensor.data_ptr, results))
        return results

    def after_rule(self, normed: Tensor, read: Tensor) -> Tensor:
        """Return the block's output, from what the rule has read: [B, 1, H, V]."""
        read, y = read.contiguous(), torch.empty_like(self.x)
        inputs = self.x.data_ptr(), normed.data_ptr(), address(read, self.value_shape)
        run("after_rule", *self.sizes, *inputs, *self.after, y.data_ptr())
        return y


def _mixer_and_mlp(block: Block) -> tuple[Any, Any]:
    """Return those of a block that has a recurrent mixer with a fixed schedule, and one MLP."""
    parts = unchanged(block, Block)._modules
    mixer, (mlp, *chain) = parts["mixer"], parts["mlps"]._modules.values()
    kind: type = type(mixer)
    if chain or block._body is not Block._mix_and_feed or not _adds_only_a_rule(kind):
        raise Unfit
    is_learned = unchanged(mixer, kind).openings is not None
    if is_learned or unchanged(mlp, MLP)._buffers["open_units"] is not None:
        raise Unfit
    return mixer, mlp


@cache
def _adds_only_a_rule(kind: type) -> bool:
    return all(getattr(kind, name, None) is getattr(RecurrentMixer, name) for name in REPLACED)


def _weight(module: nn.Module, kind: type, *shape: int) -> int:
    return address(unchanged(module, kind)._parameters.get("weight"), shape)
