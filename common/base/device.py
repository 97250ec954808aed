"""Where, and in what precision, a trained model runs."""

import ctypes
import os
import platform
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from common.errors import RunFailedError, UserError, first_line

DEVICE_FILES = Path("/dev")


def require_usable_gpus(key: str) -> None:
    """Refuse to let `key=auto` fall back to the CPU beside GPUs that torch cannot use."""
    is_allocated = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_gpus = is_allocated or any(DEVICE_FILES.glob("nvidia[0-9]*"))
    if not has_gpus or is_hidden or torch.cuda.is_available():
        return
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA"
        fix = "Install its CUDA build, with `make install CUDA=1` in a checkout."
    else:
        cause = f"torch, which was built for CUDA {torch.version.cuda}, can use none of them"
        fix = (
            "Check that the job asks for GPUs, and that nvidia-smi shows this CUDA or a later one."
        )
    raise UserError(f"This node has GPUs, but {cause}.", f"{fix} To use the CPU, set {key}=cpu.")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UserError(
            f"device={name} is not available: {first_line(error)}.", "Use device=cpu."
        ) from None


def keep_freed_memory() -> None:
    """Otherwise glibc returns each activation's memory to the OS, and page-faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


@contextmanager
def shapes_only() -> Iterator[None]:
    """Build modules on the meta device, without the initialization that torch would simulate."""
    with torch.device("meta"), _WithoutInit():
        yield


class _WithoutInit(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == "torch.nn.init" and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs)


def memory_of(device: torch.device) -> int | None:
    """Return the device's memory in bytes, or None if it is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    known = hasattr(os, "sysconf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if known else None


def gpu_memory(device: torch.device) -> int | None:
    """Return the bytes of this node's smallest GPU, so that all of its ranks decide alike."""
    if device.type != "cuda":
        return None
    indices = range(torch.cuda.device_count())
    return min(torch.cuda.get_device_properties(index).total_memory for index in indices)


def require_memory(least: int, device: torch.device, what: str, fix: str) -> None:
    if (capacity := memory_of(device)) is not None and least > capacity:
        raise UserError(
            f"{what} takes over {least // 10**9:,} GB, and this {device.type} has "
            f"{capacity / 1e9:.0f} GB.",
            fix,
        )


def has_bfloat16(device: torch.device) -> bool:
    on_cuda = device.type == "cuda" and torch.cuda.is_available()
    return on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """bfloat16 on a GPU that has it: in float32, attention over a long prompt is not fused."""
    return torch.autocast("cuda", torch.bfloat16) if has_bfloat16(device) else nullcontext()


def is_mixed(device: torch.device) -> bool:
    """Whether a model runs in bfloat16 here: by `mixed_precision`, or by choice on a CPU."""
    return has_bfloat16(device) or torch.is_autocast_enabled("cpu")


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Keep float32 in float32, which a caller's autocast would round in every product."""
    return torch.autocast(device.type, enabled=False)


@contextmanager
def changing_shapes() -> Iterator[None]:
    """Leave out cuDNN's attention, which builds a plan for each length, and so for each token."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """Explain a collective that failed. gloo raises a plain `RuntimeError` for one."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo/" not in str(error):
            raise
        said = first_line(error).rpartition("] ")[2].partition(". ")[0]
        raise RunFailedError(
            f"{socket.gethostname()} lost contact with another of the job's processes: {said}. "
            "That process has died, its node is cut off, or it is busy for longer than "
            "trainer.timeout_minutes. Run the same command to resume."
        ) from None
