"""What this machine has, and how to get the most from it."""

import os
import platform
from typing import Any

import torch
from lightning.fabric.utilities.throughput import get_available_flops

from common.base.device import has_bfloat16, keep_freed_memory, require_usable_gpus
from common.base.terminal import quantity
from common.config.training import Devices
from common.errors import UserError


def tune_process() -> None:
    """Call before any tensor work, since threads inherit the handling of denormals."""
    torch.set_flush_denormal(True)
    keep_freed_memory()


def choose_accelerator(accelerator: str) -> str:
    if accelerator != "auto":
        return accelerator
    require_usable_gpus("trainer.accelerator")
    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_precision(precision: str, accelerator: str) -> Any:
    if precision != "auto":
        return precision
    fast = accelerator in ("cuda", "gpu") and has_bfloat16(torch.device("cuda"))
    return "bf16-mixed" if fast else "32-true"


def allow_tf32(precision: str) -> None:
    """Under bf16, what stays in float32 may use the tensor cores; `32-true` stays exact."""
    if torch.cuda.is_available() and precision.startswith("bf16"):
        torch.set_float32_matmul_precision("high")


def peak_flops(device: torch.device, precision: str) -> float | None:
    """Return the device's rated FLOP/s, where it is known."""
    dtype = torch.bfloat16 if precision.startswith("bf16") else torch.float32
    if device.type != "cuda":
        return None
    if "H200" in (name := torch.cuda.get_device_name(device)):
        # Lightning knows it under other names, and with the rates of sparse products.
        bfloat16, float32 = (835.5e12, 60e12) if "NVL" in name else (989.4e12, 66.9e12)
        return bfloat16 if dtype == torch.bfloat16 else float32
    return get_available_flops(device, dtype)


def describe(device: torch.device, count: int) -> dict[str, object]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    cores = {"cores": os.cpu_count(), "threads": torch.get_num_threads()}
    return {"accelerator": device.type, "name": name, "devices": count} | cores


def name_of(device: torch.device) -> str:
    """Return the device's model. A CPU's speed also depends on the threads, so it names them."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"CPU ({model}, {quantity(torch.get_num_threads(), 'thread')})"


def devices_per_node(keys: Devices) -> int:
    if keys.devices in ("auto", -1):
        return max(1, torch.cuda.device_count())
    count = len(keys.devices) if isinstance(keys.devices, list) else keys.devices
    if not isinstance(count, int) or count < 1:
        raise UserError(f"trainer.devices={keys.devices} is not valid.", "Give a count, or auto.")
    return count
