"""The processes of one evaluation. Lightning's Fabric starts and joins them."""

import logging
from typing import Any, TypeVar

import torch

from common.base.device import choose_device, naming_lost_ranks, require_usable_gpus
from common.config.training import Devices
from common.errors import UserError, first_line

T = TypeVar("T")


class Ranks:
    """Knows its device at once, so that input can be checked before `launch` starts the others."""

    def __init__(self, device: str, trainer: Devices | None = None) -> None:
        if device == "auto":
            require_usable_gpus("device")
        self.device, self.fabric = choose_device(device), None
        if trainer is None or trainer.is_single:
            return
        from lightning.fabric import Fabric
        from lightning.fabric.utilities.exceptions import MisconfigurationException

        from common.base.launch import cluster_plugins, require_launched, set_timeout

        logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
        try:
            self.fabric = Fabric(
                accelerator=self.device.type,
                strategy="ddp",
                plugins=[*cluster_plugins()],
                devices=trainer.devices,
                num_nodes=trainer.num_nodes,
            )
        except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
            raise UserError(
                f"Lightning rejects these trainer settings: {first_line(error)}.",
                "Check trainer.devices and trainer.num_nodes.",
            ) from None
        strategy: Any = self.fabric.strategy
        require_launched(strategy.num_processes * strategy.num_nodes, strategy.num_nodes, True)
        set_timeout(strategy, trainer.timeout_minutes)
        self.device = self.fabric.device

    def launch(self) -> tuple[int, int]:
        """Return this process's rank, and how many there are."""
        if self.fabric is None:
            return 0, 1
        self.fabric.launch()
        return self.fabric.global_rank, self.fabric.world_size

    def from_first(self, value: T) -> T:
        if self.fabric is None:
            return value
        with naming_lost_ranks():
            return self.fabric.broadcast(value)

    def gather(self, value: T) -> list[T]:
        if self.fabric is None:
            return [value]
        gathered = [value] * self.fabric.world_size
        with naming_lost_ranks():
            torch.distributed.all_gather_object(gathered, value)
        return gathered
