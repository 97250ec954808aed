"""Titans' long-term memory, in two forms.

Each has its definition in `rule`, its chunk form in `chunks`, and in `fused` what it hands to its
kernels, which are in its `triton` package and in `proteus.ops.cpp`.
"""

from proteus.ops.titans.base import TitansState
from proteus.ops.titans.normed.rule import Titans, titans
from proteus.ops.titans.stable.rule import StableTitans, stable_titans

__all__ = ["StableTitans", "Titans", "TitansState", "stable_titans", "titans"]
