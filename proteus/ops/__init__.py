"""Memory rules as pure functions. They need nothing but torch.

Each takes `mask=None, state=None, kernel="auto"` and returns `(output, state)`. Running a
sequence in pieces, with the state passed on and the mask sliced, equals running it at once.

    q, k, p                          [B, T, H, K]
    v, output                        [B, T, H, V]
    log_decay, beta, rate, momentum  [B, T, H]; KDA's log_decay is [B, T, H, K]
    mask                             bool [T, K] or [B, T, K]; for Titans, D in place of K

With `layout=BlockLayout(axis, renormalize)`, the mask covers V or H instead; see `layout.py`.

An open coordinate must stay open, and the locked part of a state must hold its initial value;
`arguments` checks both. Unless asked to renormalize, the ops leave scaling to the layer.
"""

from proteus.ops.comba import comba
from proteus.ops.deltanet import deltanet, gated_deltanet
from proteus.ops.draw import Draw
from proteus.ops.kda import kda
from proteus.ops.layout import BlockLayout
from proteus.ops.retnet import retnet
from proteus.ops.rule import MatrixRule, Rule
from proteus.ops.swla import swla
from proteus.ops.titans.rule import titans
from proteus.ops.titans_v1 import titans_v1

__all__ = [
    "BlockLayout",
    "Draw",
    "MatrixRule",
    "Rule",
    "comba",
    "deltanet",
    "gated_deltanet",
    "kda",
    "retnet",
    "swla",
    "titans",
    "titans_v1",
]
