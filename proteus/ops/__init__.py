"""Memory rules as pure functions. They need nothing but torch.

Each takes `mask=None, state=None, kernel="auto"` and returns `(output, state)`. Running a
sequence in pieces, with the state passed on and the mask sliced, equals running it at once.

    q, k, p                          [B, T, H, K]
    v, output                        [B, T, H, V]
    log_decay, beta, rate, momentum  [B, T, H]
    mask                             bool [T, K] or [B, T, K]; for Titans, D in place of K

With `reading=Reading(axis, renormalize)`, the mask covers V or H instead; see `reading`.

An open coordinate must stay open, and the locked part of a state must hold its initial value;
`arguments` checks both. Unless asked to renormalize, the ops leave scaling to the layer.
"""

from proteus.ops.comba import comba
from proteus.ops.deltanet import deltanet, gated_deltanet
from proteus.ops.draw import Draw
from proteus.ops.kernels import KERNELS
from proteus.ops.reading import Reading
from proteus.ops.retnet import retnet
from proteus.ops.rule import MatrixRule, Rule
from proteus.ops.swla import SWLAState, swla
from proteus.ops.titans import TitansState, stable_titans, titans

__all__ = [
    "KERNELS",
    "Draw",
    "MatrixRule",
    "Reading",
    "Rule",
    "SWLAState",
    "TitansState",
    "comba",
    "deltanet",
    "gated_deltanet",
    "retnet",
    "stable_titans",
    "swla",
    "titans",
]
