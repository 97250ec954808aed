"""Float32 matrix products at the full speed of an AMD CPU.

torch leaves them to MKL, which does not use AVX-512 there. oneDNN does, at over twice the speed.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from common.base.device import full_precision

# oneDNN takes about 10 µs longer to start a product, and 0.5 ms to compile each new shape.
LEAST_MULTIPLY_ADDS = 2**24
KEPT_SHAPES = 256  # each takes up to 1 MB, and by default it keeps 1,024
# Fused attention cuts a short sequence into products so small that starting them takes longest.
LONGEST_UNFUSED = 256
_ONEDNN = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
_CUDA = torch.backends.cuda.matmul


def fast_products(device: torch.device, tokens: int, width: int) -> AbstractContextManager[object]:
    """Return the context in which a model of that `width` runs fastest on `tokens` at a time.

    In it, a matrix that is broadcast over a batch gets copied for each row. That happens to a
    frozen `Linear` whose input is not contiguous.
    """
    if device.type != "cpu" or torch.compiler.is_compiling():
        return nullcontext()
    is_wanted = tokens * width**2 >= LEAST_MULTIPLY_ADDS and _switch_is_free()
    return _through_onednn() if is_wanted and _gains_and_stays_exact() else nullcontext()


def fast_attention(*batch: Tensor) -> AbstractContextManager[object]:
    """Within `fast_products`, return the context for both passes over these tokens [B, T]."""
    is_short = all(tokens.is_cpu and tokens.shape[1] <= LONGEST_UNFUSED for tokens in batch)
    is_onednn = is_short and _ONEDNN.fp32_precision == "bf16"
    return sdpa_kernel(SDPBackend.MATH) if is_onednn else nullcontext()


def _switch_is_free() -> bool:
    """A caller may have set it, and it would also lower the precision of a GPU's products."""
    is_unset = _ONEDNN.fp32_precision == _CUDA.fp32_precision == "none"
    return is_unset and not torch.cuda.is_initialized()


@contextmanager
def _through_onednn() -> Iterator[None]:
    """Allowing bfloat16 is torch's only switch for it. oneDNN rounds only on a CPU with AMX.

    With oneDNN's own switch alone, `torch.get_float32_matmul_precision` would raise an error.
    """
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        if _ONEDNN.fp32_precision == "bf16":  # or the caller has chosen another meanwhile
            torch.set_float32_matmul_precision("highest")
            _ONEDNN.fp32_precision = _CUDA.fp32_precision = "none"


@cache
def _gains_and_stays_exact() -> bool:
    cpu = torch.cpu.get_capabilities()
    if "AMD" not in cpu.get("cpu_name", "") or not cpu.get("avx512_bf16"):
        return False
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read at first use
        os.environ.setdefault(capacity, str(KEPT_SHAPES))
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    unrounded = identity + 2**-20
    with _through_onednn(), full_precision(identity.device):
        return torch.equal(unrounded @ identity, unrounded)
