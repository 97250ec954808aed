"""The memory that a training takes on each device."""

from typing import NamedTuple

import torch
from torch import nn

from common.base.device import memory_of, require_memory
from common.train.model import Trainable


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @classmethod
    def of(
        cls, model: Trainable, shards: int, activations: int, defers: bool = False
    ) -> "Footprint":
        """`model` may be on the meta device. Frozen weights are never sharded.

        Args:
            defers: FSDP keeps the whole gradients from one micro-batch to the next.
        """
        frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        share, gathered = 4 * trained // shards, 0
        if shards > 1:  # the root unit, plus the current and the prefetched block
            blocks = [_trained_bytes(block) for block in model.repeated_blocks()]
            gathered = 4 * trained - sum(blocks) + 2 * max(blocks, default=0)
        gradients = share + (4 * trained if defers and shards > 1 else gathered)
        return cls(4 * frozen + share + gathered, gradients, 2 * share, activations)

    def describe(self, device: torch.device) -> str:
        parts = {**self._asdict(), "total": sum(self)}
        sizes = {name: f"{size / 1e9:8.2f} GB" for name, size in parts.items()}
        if not self.activations:
            sizes["activations"] = "    not estimated, and left out of the total"
        lines = [f"  {name:<12}{size}" for name, size in sizes.items()]
        if capacity := memory_of(device):
            lines.append(f"This machine's {device.type} has {capacity / 1e9:.0f} GB.")
        return "\n".join(["Estimated memory per device:", *lines])


def can_defer_reduction(model: Trainable, capacity: int | None) -> bool:
    """Whether the whole gradients take so little of `capacity` bytes that FSDP may keep them."""
    return capacity is not None and 8 * _trained_bytes(model) <= capacity


def require_room(model: Trainable, shards: int, tokens: int, device: torch.device) -> None:
    """Refuse what cannot fit even if each layer keeps only its input, for `tokens` at once."""
    fixed = sum(Footprint.of(model, shards, 0))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    fix = "Choose a smaller model, or shard it across devices with trainer=fsdp."
    require_memory(fixed, device, f"Training {parameters:,} parameters", fix)
    width = max(
        (m.embedding_dim for m in model.modules() if isinstance(m, nn.Embedding)), default=1
    )
    least = fixed + 2 * tokens * width * (len(model.repeated_blocks()) + 8)
    fix = "Lower data.context or data.micro_batch_size."
    require_memory(least, device, f"Training on {tokens:,} tokens at once", fix)


def _trained_bytes(module: nn.Module) -> int:
    return sum(4 * p.numel() for p in module.parameters() if p.requires_grad)
