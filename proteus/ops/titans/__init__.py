"""Titans' long-term memory.

`rule` has the definition, `chunks` the chunk-parallel form in torch, and `fused` the wrapper of the
kernels in `triton` and `proteus.ops.cpp`.
"""
