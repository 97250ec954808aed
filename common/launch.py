"""What a launcher, torchrun or SLURM, has started."""

import os

from lightning.fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from common.errors import UserError


def require_launched(wanted: int) -> None:
    """Refuse a device count that is not the launcher's, with which ranks would wait for ever."""
    started = os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS")
    # A SLURM job with several tasks may well run one device's training in each.
    is_launched = TorchElasticEnvironment.detect() or (SLURMEnvironment.detect() and wanted > 1)
    if is_launched and started and int(started) != wanted:
        raise UserError(
            f"The launcher started {started} processes, and the trainer expects {wanted}.",
            "Add trainer=ddp, with trainer.devices per node and trainer.num_nodes to match.",
        )
