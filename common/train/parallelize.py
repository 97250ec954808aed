"""What is done to a model, written for one device, so that it trains at scale."""

from typing import Any, TypeVar

Model = TypeVar("Model", bound=Any)


def parallelize(
    model: Model, checkpointing: bool = False, compile: bool = False, mesh: Any = None
) -> Model:
    """Apply activation checkpointing, compiling and sharding to a `Trainable`, in place.

    From the outside in, a block then runs FSDP's hooks, the checkpoint, and its compiled code. A
    graph break inside a checkpoint that is being traced would send the whole block to eager mode,
    and hooks inside the checkpoint would run again in the backward pass.

    Args:
        mesh: the devices to shard over.
    """
    if checkpointing and hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
    if compile:
        for block in model.repeated_blocks():
            block.compile()
    if mesh is not None:
        from common.train.sharding import shard

        shard(model, mesh)
    return model
