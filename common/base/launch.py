"""Who starts a job's processes: torchrun, SLURM's srun, or Lightning itself."""

import os
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from common.base.terminal import quantity
from common.errors import UserError

T = TypeVar("T")


class _Srun(SLURMEnvironment):
    """Lightning refuses `--ntasks`, which works. `require_launched` checks the counts."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def cluster_plugins() -> list[ClusterEnvironment]:
    """Return where Lightning is to read its ranks from, unless it finds that out by itself."""
    if TorchElasticEnvironment.detect() or "SLURM_NTASKS" not in os.environ:
        return []  # under torchrun, SLURM's variables describe torchrun and not its workers
    if _srun_tasks() == 1:
        return [LightningEnvironment()]
    return [_Srun(auto_requeue=False)]  # Lightning's own requeueing saves in the middle of a step


def set_timeout(strategy: Any, minutes: float | None) -> None:
    """Call before several processes join. A strategy that Lightning chose takes no arguments."""
    # torch looks up its peers' names for its log. On a node that cannot reach its name server,
    # each look-up would stall the job for ten seconds per server.
    os.environ.setdefault("RES_OPTIONS", "timeout:1")
    if minutes is not None:
        strategy._timeout = timedelta(minutes=minutes)


def from_first_rank(value: T) -> T:
    """Return rank 0's value on every rank. Call after the processes have joined."""
    values = [value]
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(values)
    return values[0]


def require_launched(wanted: int, nodes: int = 1, distributed: bool = False) -> None:
    """Refuse a device count that differs from the launcher's, as the ranks would hang.

    Args:
        wanted: the processes that the trainer expects, over all its `nodes`.
        distributed: a strategy for several devices was asked for.
    """
    if TorchElasticEnvironment.detect():
        started = int(os.environ["WORLD_SIZE"])
        on_nodes = int(os.environ.get("GROUP_WORLD_SIZE", nodes))
    elif _srun_tasks() > 1 and (wanted > 1 or distributed):  # else each task is a job of its own
        started = _srun_tasks()
        on_nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", nodes))
    elif nodes > 1 and "MASTER_ADDR" not in os.environ:
        raise UserError(
            f"trainer.num_nodes={nodes}, and no launcher has started the other nodes' processes.",
            "Start the command with srun, one task per device, or with torchrun on each node.",
        )
    else:
        return
    if started != wanted:
        raise UserError(
            f"The launcher started {quantity(started, 'process', 'processes')}, and the trainer "
            f"expects {wanted}.",
            "Add trainer=ddp, with trainer.devices per node and trainer.num_nodes to match.",
        )
    if on_nodes != nodes:
        raise UserError(
            f"The launcher's processes are on {quantity(on_nodes, 'node')}, and "
            f"trainer.num_nodes={nodes}.",
            f"Set trainer.num_nodes={on_nodes}, and start trainer.devices processes on each.",
        )


def has_outside_launcher() -> bool:
    """Return whether torchrun or srun, and not rank 0, has started the other ranks."""
    return TorchElasticEnvironment.detect() or _srun_tasks() > 1


def own_rendezvous() -> dict[str, str]:
    """Return the environment in which the ranks of the next job meet. Call it on every rank.

    torchrun's store outlives a job, and a rank that found an earlier job's addresses there would
    hang. So rank 0 of each job hosts a new store, and torchrun's only passes on its port.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return {}
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Rank 0 may be busy for long, and torchrun ends the others if it dies.
    store = torch.distributed.TCPStore(*address, timeout=timedelta(days=7))
    launch = f"proteus-mone/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    job = store.add(f"{launch}/jobs of rank {os.environ['RANK']}", 1)
    key = f"{launch}/port of job {job}"
    if os.environ["RANK"] == "0":
        store.set(key, str(find_free_network_port()))
    return {"MASTER_PORT": store.get(key).decode(), "TORCHELASTIC_USE_AGENT_STORE": "False"}


def _srun_tasks() -> int:
    """Return how many copies of this command SLURM has started.

    A batch script or salloc's shell sees SLURM_NTASKS too, but runs once, outside any step.
    """
    outside_a_step = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    if outside_a_step or "SLURM_NTASKS" not in os.environ or not SLURMEnvironment.detect():
        return 1
    return int(os.environ["SLURM_NTASKS"])
