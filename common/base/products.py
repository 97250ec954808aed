"""Float32 matrix products at the full speed of an AMD CPU.

torch leaves them to MKL, which does not use AVX-512 there. oneDNN does, at over twice the speed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from common.base.device import full_precision

# oneDNN takes about 10 µs longer to start a product, and 0.5 ms to compile each new shape.
LEAST_MULTIPLY_ADDS = 2**24
# Fused attention cuts a short sequence into products so small that starting them takes longest.
LONGEST_UNFUSED = 256
_ONEDNN = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def fast_products(device: torch.device, tokens: int, width: int) -> AbstractContextManager[object]:
    """Return the context in which a model of that `width` runs fastest on `tokens` at a time."""
    if device.type != "cpu" or torch.compiler.is_compiling():
        return nullcontext()
    is_large = tokens * width**2 >= LEAST_MULTIPLY_ADDS
    is_unset = is_large and _ONEDNN.fp32_precision == "none"
    return _through_onednn() if is_unset and _gains_and_stays_exact() else nullcontext()


@contextmanager
def fast_training(device: torch.device, rows: int, length: int, width: int) -> Iterator[None]:
    """Like `fast_products`, for a process that runs no sequence longer than `length` meanwhile."""
    with fast_products(device, rows * length, width):
        is_short = length <= LONGEST_UNFUSED and _ONEDNN.fp32_precision == "bf16"
        with sdpa_kernel(SDPBackend.MATH) if is_short and device.type == "cpu" else nullcontext():
            yield


@contextmanager
def _through_onednn() -> Iterator[None]:
    """Allowing bfloat16 is torch's only switch for it. oneDNN rounds only on a CPU with AMX."""
    _ONEDNN.fp32_precision = "bf16"
    try:
        yield
    finally:
        _ONEDNN.fp32_precision = "none"


@cache
def _gains_and_stays_exact() -> bool:
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in cpu.get("cpu_name", "") or not cpu.get("avx512_bf16"):
        return False
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    unrounded = identity + 2**-20
    with _through_onednn(), full_precision(identity.device):
        return torch.equal(unrounded @ identity, unrounded)
