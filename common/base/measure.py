"""The time, peak memory and multiply-adds of a call."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


def clock(device: torch.device) -> float:
    """Return the time at which the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(function: Callable[[], object], device: torch.device) -> float:
    start = clock(device)
    function()
    return clock(device) - start


def race(
    functions: Sequence[Callable[[], object]], device: torch.device, rounds: int
) -> list[float]:
    """Return each function's best time. They run in turn, after one warm-up round."""
    times = [[seconds(function, device) for function in functions] for _ in range(1 + rounds)]
    return [min(own) for own in zip(*times[1:], strict=True)]


def describe_timing(device: torch.device) -> dict[str, str | int]:
    """Return the device and the thread count, on which a timing depends."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"device": name, "threads": torch.get_num_threads()}


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Return the peak memory of the tensors that `function` allocates.

    A GPU's allocator also counts the workspace inside a kernel; elsewhere that is left out.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    with _LiveTensors() as live:
        function()
    return live.peak


def kept_bytes(function: Callable[[], object]) -> int:
    """Return what the result of `function` keeps alive, as a graph keeps its activations."""
    with _LiveTensors() as live:
        _result = function()
    return live.now


def multiply_adds(function: Callable[[], object]) -> int:
    """Count the multiply-adds of matmuls, with attention as a full square. Meta tensors work."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() // 2


class _LiveTensors(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size: int) -> None:
        self.now -= size


def _storages(values: object) -> dict[int, torch.UntypedStorage]:
    found = (x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return {id(storage): storage for storage in found}
