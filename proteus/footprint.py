"""The activations of a training step, from what one real block keeps for its backward pass."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch

from common.base.loss import LOGITS_AT_ONCE
from common.base.measure import kept_bytes
from common.base.schedule import Schedule
from proteus.layers.block import Block
from proteus.layers.mixer import Tokens
from proteus.layers.packing import MOST_PADDING
from proteus.model import ProteusForCausalLM
from proteus.ops.kernels import FUSED

PROBES = (256, 512)  # tokens


def sample_block(
    model: ProteusForCausalLM, device: torch.device, index: int = 0
) -> Callable[[int], torch.Tensor]:
    """Return a function that runs n tokens through a real copy of a block of a (meta) model."""
    block = Block(model.config, index)
    for module in block.modules():
        model._init_weights(module)
    block.to(device).train(model.training)
    # Past its horizon every block is open.
    schedule = model.model.schedule if model.model.schedule.name == "learned" else Schedule()

    def run(length: int) -> torch.Tensor:
        x = torch.randn(1, length, model.config.hidden_size, device=device, requires_grad=True)
        position = torch.arange(1, length + 1, device=device)[None] + schedule.horizon
        where = Tokens(position, None, schedule)
        return block(x, where, None)[0]

    return run


def activation_bytes(model: ProteusForCausalLM, batch: int, context: int, mixed: bool) -> int:
    """Estimate the activation memory of a training step, with all blocks open."""
    config, tokens = model.config, batch * context
    short, long = _kept_by_block(model, mixed)
    padded = tokens + round(MOST_PADDING * tokens) * config.reset_documents
    per_block = short + (long - short) * (padded - PROBES[0]) // (PROBES[1] - PROBES[0])
    residual = 4 * tokens * config.hidden_size
    recomputed = model.is_activation_checkpointing
    stack = config.num_hidden_layers * (residual if recomputed else per_block)
    # The peak comes as the backward pass begins: in the loss, or in the last block.
    logits = 3 * 4 * min(tokens * config.vocab_size, LOGITS_AT_ONCE)
    return stack + 3 * residual + max(logits, per_block * recomputed + per_block // 4)


@lru_cache(maxsize=2)  # `auto` tries several batch sizes, with and without checkpointing
def _kept_by_block(model: ProteusForCausalLM, mixed: bool) -> list[int]:
    """Return the bytes that a block keeps, for each length in `PROBES`."""
    config = model.config
    # A GPU kernel cannot run here.
    config.kernel = "auto" if config.kernel in FUSED else config.kernel
    runs = [sample_block(model, torch.device("cpu"), i) for i in range(len(config.mixers))]

    def kept(length: int) -> int:
        """Return the mean over a hybrid's kinds of block."""
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            return sum(kept_bytes(partial(run, length)) for run in runs) // len(runs)

    return list(map(kept, PROBES))
