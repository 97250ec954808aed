"""Random inputs for a rule's `example`, on which the contract and the kernels' self-check run."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class Draw:
    """Seeded float64 inputs of one size, from which a rule builds its example.

    Args:
        value_dim, width: the widths of the values and of the mask, to match those of a real call.
    """

    batch: int
    length: int
    heads: int
    dim: int
    generator: torch.Generator
    value_dim: int | None = None
    width: int | None = None

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def vectors(self, dim: int | None = None) -> Tensor:
        """Return [B, T, H, dim] from N(0, 1)."""
        return self.normal(self.batch, self.length, self.heads, dim or self.dim)

    def unit_vectors(self) -> Tensor:
        """Return [B, T, H, dim] of length 1."""
        return F.normalize(self.vectors(), dim=-1)

    def gate(self, bias: float = 0.0) -> Tensor:
        """Return [B, T, H] in (0, 1), around sigmoid(bias)."""
        return (self.normal(self.batch, self.length, self.heads) + bias).sigmoid()

    def qkv(self) -> dict[str, Tensor]:
        """Return queries, keys, and values of another width, which catches swapped axes."""
        q, k = self.unit_vectors(), self.unit_vectors()
        return {"q": q, "k": k, "v": self.vectors(self.value_dim or self.dim + 3)}
