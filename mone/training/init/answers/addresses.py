"""The keys, queries and hidden units from which the fit starts.

They are scaled down to where the SiLU is linear. A rectified address has a mean, which rotary
positions turn into more noise than a faint subject can bear.
"""

import torch
from torch import Tensor

from mone.model.adapters import Attention
from mone.model.memory import LayerMemory
from mone.training.init.answers.roles import Addressed
from mone.training.init.induction import dominant_size, slow_channels
from mone.training.init.layers import Activations
from mone.training.init.linalg import canonical_codes, centred, orthogonal, rms

LINEAR = 0.01  # the size of a channel before the SiLU
CURVE = 0.5  # the size of a hidden unit's quadratic part, relative to its linear part
DOMINANCE = 10.0  # beyond the usual one, since the frozen projection is noise here
ROW_NORM = 1e9  # of W_out: so large that no text fills a row, and renormalization hardly acts


def start_addresses(
    memory: LayerMemory, frozen: Attention, seen: Activations, addressed: Addressed
) -> None:
    """A head's slowest channel is a constant, and its other slow ones hold the address."""
    heads, _, dim, _ = memory.start.shape
    slow = slow_channels(memory, seen.frequencies)
    constant, channels = slow[0], slow[2:]
    *codes, correlations = canonical_codes(addressed.written, addressed.asking)
    ranks = torch.arange(memory.settings.rank)[addressed.ranks][: len(correlations)]
    spread = torch.zeros(heads, dim, len(ranks), dtype=torch.float64)
    for head in spread[addressed.heads]:  # each sees the code through a rotation of its own
        head[channels] = orthogonal(len(channels), len(ranks)) * correlations[: len(ranks)] ** 2
        head /= head.norm()
    is_used = spread.any(2).flatten()
    for side, code, x in zip("kq", codes, (addressed.written, addressed.asking), strict=True):
        name = f"{side}_proj"
        size = DOMINANCE * dominant_size(frozen, name, seen) * len(channels) ** 0.5
        up = size * spread.flatten(0, 1) / memory.own.scale
        memory.own.down[name].weight[ranks] = centred(code[: len(ranks)], x).float()
        memory.own.up[name].weight[:, ranks] = up.float()
        scale = getattr(memory, f"{side}_scale").view(heads, dim)
        scale[addressed.heads] = (LINEAR / size * is_used).view(heads, dim)[addressed.heads]
        getattr(memory, f"{side}_shift").view(heads, dim)[addressed.heads, constant] = LINEAR
    for w_in, w_gate, w_out in memory.start[addressed.heads]:
        w_out[:, 0] = ROW_NORM  # in a unit that is never active
        w_in[1:, constant] = 1
        w_in[1:, channels] = CURVE * _directions(dim - 1, len(channels))
        w_gate[1:, channels] = _directions(dim - 1, len(channels))


def _directions(units: int, channels: int) -> Tensor:
    """Return [units, channels], under which an address of length 1 gives each unit about 1."""
    directions = orthogonal(units, channels).float()
    return directions / rms(directions)
