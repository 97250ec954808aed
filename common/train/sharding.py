"""FSDP2, with the checkpoints that one device writes and reads."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from common.train.model import Trainable


def shard(model: Trainable, mesh: DeviceMesh, mixed: bool = False) -> None:
    """Shard what is trained: block by block, and the rest as one unit.

    Args:
        mixed: gather the blocks' `autocast_weights` in bfloat16, as autocast would round them
            anyway. A unit has one dtype, so the blocks' other weights join the rest, in float32.
    """
    # Titans' state is a view, and no code changes a block's outputs in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")
    frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
    trained = set(model.parameters()) - frozen
    blocks = [b for b in model.repeated_blocks() if any(p.requires_grad for p in b.parameters())]
    if mixed and (narrow := trained.intersection(model.autocast_weights())):
        # The root comes first, since it would not look into a block that is a unit already.
        fully_shard(model, mesh=mesh, ignored_params=frozen | narrow)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        for block in blocks:
            others = set(block.parameters()) - narrow
            fully_shard(block, mesh=mesh, mp_policy=policy, ignored_params=others)
    else:
        for unit in (*blocks, model):
            fully_shard(unit, mesh=mesh, ignored_params=frozen)
    register_fsdp_forward_method(model, "score")


class ShardedStrategy(ModelParallelStrategy):
    """Data parallel over all ranks.

    The optimizer's state keeps the numbering of one device. torch.distributed.checkpoint's
    functions for it would rename it, and restore only the entries that a first step creates.
    """

    def __init__(self) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        options = StateDictOptions(
            full_state_dict=True, cpu_offload=True, ignore_frozen_params=True
        )
        return get_model_state_dict(self.model, options=options)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        def whole(tensor: DTensor) -> torch.Tensor | None:
            gathered = tensor.full_tensor()
            return gathered.cpu() if self.is_global_zero else None

        return tree_map_only(DTensor, whole, optimizer.state_dict())

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Any = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(checkpoint_path)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(self.model, dict(checkpoint["state_dict"]), options=options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (saved,) = self.optimizers, checkpoint["optimizer_states"]
        parameters = [
            parameter for group in optimizer.param_groups for parameter in group["params"]
        ]
        state = {
            index: {name: _split_like(parameters[index], x) for name, x in moments.items()}
            for index, moments in saved["state"].items()
        }
        optimizer.load_state_dict(saved | {"state": state})


def _split_like(sharded: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    if not isinstance(sharded, DTensor) or whole.ndim == 0:
        return whole
    part = distribute_tensor(whole, sharded.device_mesh, sharded.placements, src_data_rank=None)
    return part.clone()  # or the full tensor and its file stay in memory
