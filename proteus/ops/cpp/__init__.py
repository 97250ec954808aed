"""Kernels in C++, compiled for this machine's CPU on first use, in a few seconds, and cached."""

import ctypes
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.base.cache import cache_folder
from common.errors import UserError

SOURCES = Path(__file__).parent
REALS = {torch.float32: "float", torch.float64: "double"}


@cache
def library(name: str, dtype: torch.dtype, **sizes: int) -> Any:
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17", "-O3", native]
    # The predefined macros identify the compiler and the CPU, so machines can share the cache.
    machine = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    command += ["-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", "-pthread"]
    if "__clang__" not in machine:  # GCC's OpenMP runtime is the one that torch has loaded
        command += ["-fopenmp"]
    command += [f"-DREAL={REALS[dtype]}", *(f"-D{key}={size}" for key, size in sizes.items())]
    sources = [(SOURCES / file).read_text() for file in (f"{name}.cpp", "tiles.h", "threads.h")]
    key = hashlib.sha256(repr([machine, command, sources]).encode()).hexdigest()[:32]
    kernels = cache_folder() / "kernels"
    # The file name includes a checksum, since loading a damaged library crashes the process.
    for built in kernels.glob(f"{name}-{key}-*.so"):
        if built.stem.endswith(_digest(built)):
            return ctypes.CDLL(str(built))
    kernels.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kernels) as folder:  # ranks may race
        _run([*command, str(SOURCES / f"{name}.cpp"), "-o", str(built := Path(folder, "built"))])
        return ctypes.CDLL(str(built.replace(kernels / f"{name}-{key}-{_digest(built)}.so")))


def padded(width: int) -> int:
    """Kernels take widths in multiples of the widest vector."""
    return -(-width // 16) * 16


def call(function: Any, *fields: int | Tensor | None) -> None:
    """Pass integers and contiguous tensors as one struct of 64-bit fields."""
    words = [x or 0 if x is None or isinstance(x, int) else _address(x) for x in fields]
    function(struct.pack(f"{len(words)}q", *words))


def _address(x: Tensor) -> int:
    if x.is_cpu and x.is_contiguous() and not x.is_neg() and (address := x.data_ptr()):
        return address
    raise UserError("A tensor is not plain memory on the CPU.", "Use kernel=torch.")


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise RuntimeError(f"{command[0]} failed: {errors[0] if errors else result.stderr}")
    return result.stdout
