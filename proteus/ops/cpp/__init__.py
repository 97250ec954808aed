"""Kernels in C++, compiled for this machine's CPU on first use, in a few seconds, and cached."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.cache import cache_folder

SOURCES = Path(__file__).parent
REALS = {torch.float32: "float", torch.float64: "double"}


@cache
def library(name: str, dtype: torch.dtype, **sizes: int) -> Any:
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17", "-O3", native]
    # The compiler's own macros name it and the CPU, so a cache that machines share stays right.
    machine = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    command += ["-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", "-pthread"]
    command += [f"-DREAL={REALS[dtype]}", *(f"-D{key}={size}" for key, size in sizes.items())]
    sources = [(SOURCES / file).read_text() for file in (f"{name}.cpp", "tiles.h")]
    key = hashlib.sha256(repr([machine, command, sources]).encode()).hexdigest()[:32]
    target = cache_folder() / "kernels" / f"{name}-{key}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # ranks may race
            _run([*command, str(SOURCES / f"{name}.cpp"), "-o", f"{folder}/built"])
            with Path(folder, "built").open("rb") as file:
                os.fsync(file.fileno())
            Path(folder, "built").replace(target)
    return ctypes.CDLL(str(target))


def padded(width: int) -> int:
    """Kernels take widths in multiples of the widest vector."""
    return -(-width // 16) * 16


def call(function: Any, *fields: int | Tensor | None) -> None:
    """Pass integers and contiguous tensors as one struct of 64-bit fields."""
    assert all(field.is_contiguous() for field in fields if isinstance(field, Tensor))
    words = [field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields]
    function((ctypes.c_int64 * len(words))(*words))


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise RuntimeError(f"{command[0]} failed: {errors[0] if errors else result.stderr}")
    return result.stdout
