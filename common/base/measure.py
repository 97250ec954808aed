"""The time, peak memory and multiply-adds of a call."""

import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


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
    functions: Sequence[Callable[[], object]],
    device: torch.device,
    rounds: int,
    timer: Callable[[Callable[[], object], torch.device], float] = seconds,
) -> list[float]:
    """Return each function's best time. They run in turn, after one warm-up round."""
    times = [[timer(function, device) for function in functions] for _ in range(1 + rounds)]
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
    with sdpa_kernel(SDPBackend.MATH), _FlopCounter() as counter:
        function()
    return counter.flops // 2


class _LiveTensors(TorchDispatchMode):
    """Counts the bytes that are alive.

    On meta tensors it makes each distinct call only once, as torch's shape inference is slow.
    """

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, ops that may copy, such as `reshape`, arrive here as views too.
        if func.is_view and not torch.is_inference_mode_enabled():
            return func(*args, **kwargs)
        inputs = _tensors([args, *kwargs.values()])
        is_meta = inputs and all(x.is_meta for x in inputs)
        call = (func, _described([args, *kwargs.items()])) if is_meta else None
        if call in self._layouts:
            shape, strides, dtype = self._layouts[call]
            result = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            self._allocate(result.untyped_storage())
            return result
        result = func(*args, **kwargs)
        given = _storages(inputs)
        new = [x for key, x in _storages(_tensors([result])).items() if key not in given]
        for storage in new:
            self._allocate(storage)
        if call and new and isinstance(result, torch.Tensor) and result.is_meta:
            self._layouts[call] = result.shape, result.stride(), result.dtype
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        self.now += storage.nbytes()
        self.peak = max(self.peak, self.now)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.now -= size


class _FlopCounter(_LiveTensors):
    """It has the formulas of torch's `FlopCounterMode`, which is several times slower."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # where ops such as `linear` arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result


def _tensors(values: Sequence[object]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _described(value: Any) -> tuple[object, ...]:
    """Return all that an op on meta tensors can know of an argument."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value  # 1 equals 1.0, and may give another dtype


def _storages(tensors: list[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
    return {id(storage): storage for storage in (x.untyped_storage() for x in tensors)}
