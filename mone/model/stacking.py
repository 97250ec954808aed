"""The writes of many layers as one batched operation.

They do not depend on one another, and a GPU would spend longer on launching their kernels layer by
layer than on running them.
"""

from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mone.model.adapters import Projections
from mone.model.memory import FastWeights, LayerMemory, Update
from mone.model.segments import Segment, TokenFeatures

# The name prefixes of the parameters that only a read uses.
FOR_READING = ("q_", "gate", "token_gate.", "entries.", "own.down.q_proj.", "own.up.q_proj.")


class Batch(NamedTuple):
    """S segments that have passed through the backbone together."""

    segments: list[Segment]
    features: TokenFeatures
    real: Tensor  # bool [B, S, T]


def write_layers(
    memories: list[LayerMemory], states: list[FastWeights], inputs: list[Projections], batch: Batch
) -> tuple[list[FastWeights], list[Tensor]]:
    """Return each memory's state after `batch`, and its rates [B, S, T, H, 3]."""
    if len(memories) == 1:
        state, rates = _write_layer(memories[0], states[0], inputs[0], batch)
        return [state], [rates]
    parameters = [memory.state_dict(keep_vars=True) for memory in memories]
    unused = FOR_READING + ("start",) * (memories[0].settings.blocks == 1)
    stacked = {
        f"memory.{name}": torch.stack([own[name] for own in parameters])
        for name in parameters[0]
        if not name.startswith(unused)
    }
    # `functional_call` swaps a module's parameters, which another thread may be reading.
    template = _Writing(deepcopy(memories[0], {id(x): x for x in parameters[0].values()}), batch)
    write = torch.vmap(lambda own, *given: torch.func.functional_call(template, own, given))
    state, rates = write(
        stacked,
        FastWeights(*map(torch.stack, zip(*states, strict=True))),
        Projections(*map(torch.stack, zip(*inputs, strict=True))),
    )
    return list(map(FastWeights, state.weights.unbind(), state.velocity.unbind())), rates.unbind()


def _write_layer(
    memory: LayerMemory, state: FastWeights, inputs: Projections, batch: Batch
) -> tuple[FastWeights, Tensor]:
    """Compute the updates of all segments at once, and apply them in turn."""
    updates = memory.update(inputs, batch.features, batch.real)
    by_segment = map(Update, *(part.unbind(1) for part in updates))
    for update, segment in zip(by_segment, batch.segments, strict=True):
        state = memory.write(state, update, segment)
    return state, updates.rates


class _Writing(nn.Module):
    """`functional_call` runs a module's `forward`."""

    def __init__(self, memory: LayerMemory, batch: Batch) -> None:
        super().__init__()
        self.memory = memory
        self.batch = batch

    def forward(self, state: FastWeights, inputs: Projections) -> tuple[FastWeights, Tensor]:
        return _write_layer(self.memory, state, inputs, self.batch)
