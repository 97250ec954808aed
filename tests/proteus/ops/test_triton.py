"""The Triton kernels, compiled for an H100. tests/gpu/ runs them."""

import re
import subprocess
from typing import NamedTuple

import pytest

triton = pytest.importorskip("triton")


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


@pytest.mark.parametrize(
    "name", ["write", "write_backward", "read", "read_backward", "write_gradients"]
)
def test_the_kernels_compile_for_an_h100(name, tmp_path):
    from proteus.ops.titans.stable import triton as ours

    kernel, settings = getattr(ours, name), ours.settings(64, 256, 16, exact=False)
    assert compile_for_h100(kernel, settings, tmp_path, kernel in ours.SERIAL).shared <= 227 * 1024
