"""Titans' long-term memory, in two forms.

Each has its definition in `rule`, its chunk-parallel form in `chunks`, and its kernel wrapper in
`fused`. The kernels are in its `triton` package and in `proteus.ops.cpp`. `base` and `layout` hold
what the two forms share.
"""

from proteus.ops.titans.base import TitansState
from proteus.ops.titans.normed.rule import Titans, titans
from proteus.ops.titans.stable.rule import StableTitans, stable_titans

__all__ = ["StableTitans", "Titans", "TitansState", "stable_titans", "titans"]
