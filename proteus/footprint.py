"""The activations of a training step, from what one real block keeps for its backward pass."""

from typing import Any

import torch

from common.loss import LOGITS_AT_ONCE
from common.measure import kept_bytes
from proteus.layers import Tokens
from proteus.layers.block import Block
from proteus.schedule import Schedule

PROBES = (64, 128)  # tokens


def activation_bytes(model: Any, batch: int, context: int, mixed: bool) -> int:
    """`model` may be on the meta device. All blocks count as open."""
    config, tokens = model.config, batch * context
    block = Block(config)
    for module in block.modules():
        model._init_weights(module)

    def kept(length: int) -> int:
        x = torch.randn(1, length, config.hidden_size, requires_grad=True)
        where = Tokens(torch.arange(1, length + 1)[None], None, Schedule())
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            return kept_bytes(lambda: block(x, where, None)[0])

    short, long = map(kept, PROBES)
    per_block = short + (long - short) * (tokens - PROBES[0]) // (PROBES[1] - PROBES[0])
    residual = 4 * tokens * config.hidden_size
    recomputed = model.is_activation_checkpointing
    stack = config.num_hidden_layers * (residual if recomputed else per_block)
    # The peak comes as the backward pass begins: in the loss, or in the last block.
    logits = 3 * 4 * min(tokens * config.vocab_size, LOGITS_AT_ONCE)
    return stack + 3 * residual + max(logits, per_block * recomputed + per_block // 4)
