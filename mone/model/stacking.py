"""The writes of many layers as one batched operation.

They do not depend on one another, and a GPU would spend longer on launching their kernels layer by
layer than on running them.
"""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mone.model.memory import FastWeights, LayerMemory

# The name prefixes of the parameters that only a read uses.
FOR_READING = ("q_", "gate", "token_gate.", "entries.", "own.down.q_proj.", "own.up.q_proj.")


class LayerInput(NamedTuple):
    """What `LayerMemory.write` takes from its own layer."""

    state: FastWeights
    x: Tensor
    k: Tensor
    v: Tensor


def write_layers(
    memories: list[LayerMemory], inputs: list[LayerInput], **shared: Any
) -> tuple[list[FastWeights], Tensor]:
    """Return each memory's new state, and the sum of their log rates [B].

    Args:
        shared: the other arguments of `LayerMemory.write`.
    """
    if len(memories) == 1:
        state, log_rates = memories[0].write(**inputs[0]._asdict(), **shared)
        return [state], log_rates
    parameters = [dict(memory.named_parameters()) for memory in memories]
    unused = FOR_READING + ("start",) * (memories[0].settings.blocks == 1)
    names = [name for name in parameters[0] if not name.startswith(unused)]
    stacked = {name: torch.stack([own[name] for own in parameters]) for name in names}
    # `functional_call` swaps a module's parameters, which another thread may be reading.
    template = deepcopy(memories[0], {id(x): x for x in parameters[0].values()})

    def write(own: dict[str, Tensor], weights: Tensor, velocity: Tensor, *xkv: Tensor) -> Any:
        given = LayerInput(FastWeights(weights, velocity), *xkv)._asdict()
        return torch.func.functional_call(template, own, (), given | shared)

    columns = zip(*((*own.state, *own[1:]) for own in inputs), strict=True)
    state, log_rates = torch.vmap(write)(stacked, *map(torch.stack, columns))
    return list(map(FastWeights, state.weights.unbind(), state.velocity.unbind())), log_rates.sum(0)
