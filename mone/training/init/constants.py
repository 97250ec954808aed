"""`init.rate`, `init.momentum` and `init.gate`, from which every initialization goes on."""

import math

import torch

from mone.model.network import MoNe
from mone.schema.model import PAPER, Init


@torch.no_grad()
def set_constants(model: MoNe, init: Init) -> None:
    for index in model.memories.indices() if model.settings.kind == PAPER else ():
        memory = model.papers_memory(index)
        memory.gate.fill_(init.gate)
        memory.rate.bias.fill_(inverse_softplus(init.rate))
        if memory.momentum is not None:
            memory.momentum.bias.fill_(math.log(init.momentum / (1 - init.momentum)))


def inverse_softplus(rate: float) -> float:
    return rate + math.log(-math.expm1(-rate))
