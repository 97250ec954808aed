"""The Triton kernels, compiled for an H100. tests/gpu/ runs them."""

import re
import subprocess
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from proteus.workloads import Workload

triton = pytest.importorskip("triton")


KERNELS = ["write", "write_backward", "write_gradients", "share_gradients"]
KERNELS += ["read", "read_backward", "read_gradients"]


class Figures(NamedTuple):
    registers: int
    spill: int  # bytes per thread
    shared: int  # bytes
    barriers: int  # per chunk


def compile_for_h100(kernel, settings, folder, serial=True):
    fixed = {name: value for name, value in settings.items() if name in kernel.arg_names}
    options = {name: value for name, value in settings.items() if name not in fixed}
    kinds = {name: "*fp32" if name[0].isupper() else "i32" for name in kernel.arg_names}
    kinds |= {"Openings": "*i64"} | dict.fromkeys(fixed, "constexpr")
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds.values()) if "*" in kind
    }
    source = triton.compiler.ASTSource(kernel, kinds, fixed, aligned)
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), options)
    (cubin := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage, code = (
        subprocess.run(
            [triton.knobs.nvidia.cuobjdump.path, flag, cubin], capture_output=True, text=True
        ).stdout
        for flag in ("-res-usage", "-sass")
    )
    registers, spill = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    barriers = barriers_per_chunk(code, fixed["D"] // fixed["TILE"], serial)
    return Figures(registers, spill, compiled.metadata.shared, barriers)


def barriers_per_chunk(code, tiles, serial):
    """A serial kernel's outer loop is over chunks. Any other loop is over all tiles of units."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/(.*?);", code)]
    jumps = [(at, re.search(r"BRA .*?0x(\w+)", text)) for at, text in lines]
    loops = [(int(to[1], 16), at) for at, to in jumps if to]
    depths = [
        sum(begin <= at <= end for begin, end in loops) - serial
        for at, text in lines
        if "BAR.SYNC" in text
    ]
    return sum(tiles**depth for depth in depths if depth >= 0)


@pytest.mark.parametrize("chunk", [16, pytest.param(32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", KERNELS)
def test_the_kernels_compile_for_an_h100(name, chunk, tmp_path):
    from proteus.ops.titans import triton as ours

    kernel, settings = getattr(ours, name), ours.settings(64, 256, chunk, exact=False)
    figures = compile_for_h100(kernel, settings, tmp_path, kernel in ours.SERIAL)
    assert figures.shared <= 227 * 1024
    assert chunk > 16 or figures.spill == 0
    assert kernel not in ours.SERIAL or 0 < figures.barriers <= 30


class TensorCores(TorchDispatchMode):
    """Multiplies float32 matrices as `tl.dot` does at `precision`. A tensor core truncates."""

    def __init__(self, precision):
        super().__init__()
        self.terms = {"tf32": [(0, 0)], "tf32x3": [(1, 0), (0, 1), (0, 0)]}[precision]
        self.products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default)
        if not is_product or args[0].dtype != torch.float32:
            return func(*args, **kwargs or {})

        def truncated(x):
            return (x.view(torch.int32) & -(2**13)).view(torch.float32)

        a, b = ((truncated(x), truncated(x - truncated(x))) for x in args)
        self.products += 1
        return sum(func(a[i], b[j]) for i, j in self.terms)


@pytest.mark.slow
def test_the_gpus_rounding_stays_near_float64_at_8192_tokens():
    """The torch form has the kernels' products, though not in their order."""
    from proteus.ops.titans import triton as ours

    rounded, exact = (Workload(8192, 2, 64, dtype=d) for d in (torch.bfloat16, torch.float64))
    with TensorCores(ours.settings(64, 256, 16, exact=False)["DOT"]) as cores:
        actual = rounded.results("titans", "torch")
    pairs = zip(actual, exact.results("titans", "torch", rounded), strict=True)
    errors = [float((a - b).norm() / b.norm()) for a, b in pairs]
    assert cores.products > 8192 // 16 and max(errors) < 0.01, errors
