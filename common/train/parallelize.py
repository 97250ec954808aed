"""Activation checkpointing, compilation and sharding of a single-device model."""

from typing import TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from common.train.model import Trainable

Model = TypeVar("Model", bound=Trainable)
GRAPHS_PER_FUNCTION = 32


def parallelize(
    model: Model,
    checkpointing: bool = False,
    compile: bool = False,
    mesh: DeviceMesh | None = None,
    mixed: bool = False,
) -> Model:
    """Apply activation checkpointing, compiling and sharding to a `Trainable`, in place.

    From the outside in, a block then runs FSDP's hooks, the checkpoint, and its compiled code. A
    graph break inside a checkpoint that is being traced would send the whole block to eager mode,
    and hooks inside the checkpoint would run again in the backward pass.

    Args:
        mesh: the devices to shard over.
        mixed: it will run under autocast to bfloat16.
    """
    if checkpointing:
        model.activation_checkpointing_enable()
    if compile:
        # Blocks share their code, and need a graph for each kind of call: with or without a
        # gradient, a state or a fixed length. Past dynamo's own limit of 8, they run eagerly.
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, GRAPHS_PER_FUNCTION)
        for block in model.repeated_blocks():
            block.compile()
    if mesh is not None:
        from common.train.sharding import shard

        shard(model, mesh, mixed)
    return model
