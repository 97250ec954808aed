"""The linear algebra that the initializations share."""

import torch
from torch import Tensor, nn

RIDGE = 1e-2  # of the mean eigenvalue


def inverse_root(moment: Tensor, ridge: float = RIDGE) -> Tensor:
    values, vectors = torch.linalg.eigh(moment)
    return vectors * (values.clamp(min=0) + ridge * values.mean()).rsqrt() @ vectors.T


def orthogonal(rows: int, columns: int) -> Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns, dtype=torch.float64))
