"""`loss.sparsity`: the mean log write rate, so that tokens which no answer needs go unwritten."""

import torch
from torch import Tensor

from common.data.batches import NO_TOKEN
from mone.model.network import MoNe
from mone.training.losses.forward import ForwardPass


def sparsity_loss(model: MoNe, batch: ForwardPass) -> Tensor:
    real = batch.context != NO_TOKEN
    total = real.new_zeros(len(real), dtype=torch.float32)
    for index in model.layers:
        rates = torch.cat([trace.rates[index].flatten(1, 2) for trace in batch.traces], 1)
        log_rates = (rates[:, : real.shape[1]] + 1e-6).log().flatten(2).mean(-1)  # [B, N]
        total = total + (log_rates * real).sum(1)
    mean = total / (len(model.layers) * real.sum(1).clamp(min=1))
    return (mean * batch.is_target.sum(1)).sum()
