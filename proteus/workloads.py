"""The ops on random inputs, to be timed. This needs nothing but torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from proteus import ops
from proteus.schedule import block_mask

OPS = ("titans", "comba", "gated_deltanet", "kda", "deltanet", "swla", "retnet")
HIDDEN_RATIO, CHUNK = 4, 16


@dataclass
class Workload:
    length: int
    heads: int = 4
    dim: int = 64
    batch: int = 1
    device: str | torch.device = "cpu"
    dtype: torch.dtype = torch.float32
    value_dim: int | None = None

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []
        shape = (self.batch, self.length, self.heads)
        self.q, self.k = (
            self._leaf(F.normalize(self._normal(*shape, self.dim), dim=-1)) for _ in "qk"
        )
        self.v = self._leaf(self._normal(*shape, self.value_dim or self.dim))
        self.gate = self._leaf(self._normal(*shape).sigmoid())
        self.log_decay = self._leaf(F.logsigmoid(self._normal(*shape) + 6))

    def forward(self, name: str, blocks: int = 1, kernel: str = "auto") -> Callable[[], Tensor]:
        """Return a call of the op `name`, whose blocks open over the whole length."""
        op, gate, decay, width = getattr(ops, name), self.gate, self.log_decay, self.dim
        more: tuple[Tensor | int, ...]
        if name == "titans":
            width *= HIDDEN_RATIO
            w1 = self._normal(self.heads, self.dim, width)
            more = (gate, self._leaf(1 - gate), decay, self._leaf(w1), CHUNK)
        elif name == "comba":
            more = (self._leaf(0.5 * self.k), decay, gate)
        elif name == "kda":
            more = (self._leaf(F.logsigmoid(self._normal(*self.k.shape) + 6)), gate)
        elif name == "swla":
            more = (decay, self._leaf(torch.stack([gate, 1 - gate], -1)))
        else:
            more = {"gated_deltanet": (decay, gate), "deltanet": (gate,), "retnet": (decay,)}[name]
        mask = None
        if blocks > 1:
            mask = block_mask(self.length, width, blocks, self.length).to(self.device)
        return lambda: op(self.q, self.k, self.v, *more, mask=mask, kernel=kernel)[0]

    def both_passes(self, forward: Callable[[], Tensor]) -> Callable[[], None]:
        """Return forward and backward, which leaves no gradient behind."""
        cotangent = self._normal(*self.v.shape).to(self.v)

        def run() -> None:
            output = forward()
            output.backward(cotangent.view_as(output).to(output.dtype))
            for leaf in self.leaves:
                leaf.grad = None

        return run

    def results(self, name: str, kernel: str, like: "Workload | None" = None) -> list[Tensor]:
        """Return the output and gradients with three blocks, on the rounded inputs of `like`."""
        forward = self.forward(name, 3, kernel)
        for leaf, same in zip(self.leaves, (like or self).leaves, strict=True):
            leaf.data.copy_(same)
        output = forward()
        output.backward(self._normal(*output.shape).to(output))
        return [output.detach(), *(leaf.grad for leaf in self.leaves if leaf.grad is not None)]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def _leaf(self, x: Tensor) -> Tensor:
        self.leaves.append(x.detach().to(self.device, self.dtype).requires_grad_())
        return self.leaves[-1]
