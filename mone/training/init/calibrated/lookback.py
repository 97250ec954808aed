"""`calibration.lookback`: attention heads that show each token what came before it.

An early layer of a pretrained model keeps little of a word that lies a few tokens back, so an
answer's tokens cannot be addressed by their subject. Calibration therefore turns up to eight heads
of the layer below the first memory, through that layer's adapters, into:

    two heads    a mean of the last rare tokens, past any common ones: one fades fast, one slowly
    one head     a cue: how much the last ten or so tokens look like the lead to an answer
    five heads   the tokens 1 to 5 back

A token is common if many training examples hold it, as they do a task's wording.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UserError
from mone.model.adapters import Adapters
from mone.model.network import MoNe
from mone.training.init.calibrated.layer import DROWN, Layer
from mone.training.init.calibrated.moments import CUE_FADE, LAGS, Moments
from mone.training.init.linalg import inverse_root, orthogonal

FADES = (0.5, 0.2)  # what a token loses per token of distance, in logits
CUE_SIZE = 18.0  # beside a channel of the means. At 4, the rest of the stream blurs the cue.
COMMON_COST = 14.0  # what a common token loses
FLOOR = 20.0  # the most that distance costs


def lookback_layer(model: MoNe) -> int:
    """Return the layer whose heads are set, or raise if the model cannot support them."""
    index = model.layers[0] - 1
    settings = model.settings
    if index not in model.adapters or not settings.adapt_while_writing:
        raise UserError(
            "calibration.lookback needs adapters in the layer below the first memory, also "
            "while writing.",
            "Add that layer to memory.adapted_layers and set memory.adapt_while_writing=true, or "
            "set calibration.lookback=false.",
        )
    attention = model.attention(index).frozen
    if hasattr(attention, "q_norm"):
        raise UserError(
            "calibration.lookback cannot set heads whose queries and keys are normalised.",
            "Set calibration.lookback=false.",
        )
    if settings.rank < (least := attention.head_dim + 2):
        raise UserError(f"calibration.lookback needs a memory.rank of at least {least}.")
    return index


@torch.no_grad()
def set_lookback(model: MoNe, moments: Moments) -> None:
    """Set that layer's adapters, and freeze them: a small step would undo their large weights."""
    index = lookback_layer(model)
    layer = Layer(model, index, moments)
    adapters = model.adapters[index]
    width, scaling = layer.attention.head_dim, layer.attention.scaling
    own_keys, values = (layer.affine(f"{n}_proj").unflatten(0, (-1, width)) for n in "kv")
    heads, groups = layer.attention.q_proj.out_features // width, len(values)
    sharing, slowest = heads // groups, width // 2 - 1
    # Give up the key-value groups whose heads look least at the last few tokens.
    order = layer.moments["locality"][-1, :-1].view(groups, sharing).amax(1).argsort().tolist()
    free = [group * sharing + head for group in order for head in range(sharing)]
    count = min(len(FADES), max(1, sharing - 1), model.settings.rank // width)
    means, cues, first = free[:count], free[count:sharing][:1], order[0]
    lags = free[count + len(cues) :][:LAGS]

    # The projections may have no bias, so a constant is read from the input, as is commonness.
    rare, common = (moments[f"{index}.{kind}"] for kind in ("rare", "common"))
    moment = 3 * rare + common  # an error on a rare token matters more
    root = inverse_root(moment[:-1, :-1], ridge=1e-3)
    constant, is_common = (root @ root @ each[:-1, -1] for each in (moment, common))

    # A constant key makes a logit depend on the distance alone. A mean's logits are soft, so its
    # key replaces the frozen one and is too small for the frozen query to matter.
    small, keys = 0.1 * layer.size_of("k_proj"), torch.zeros(groups, width, 2 + width).double()
    keys[[head // sharing for head in lags], :slowest, 0] = DROWN * layer.size_of("k_proj")
    keys[first, :slowest, 0], keys[first, slowest, 1] = small, small  # that pair hardly turns
    keys[first, :, 2:] = -torch.eye(width)
    frozen = own_keys[first, :, :-1] + own_keys[first, :, -1:] * constant
    _set(adapters, "k_proj", torch.cat([constant[None], is_common[None], frozen]), keys)

    frequencies = model.backbone.model.rotary_emb.inv_freq.cpu().double()
    queries = torch.zeros(heads, width, 1).double()
    for head, fade in zip(means, FADES, strict=False):
        query = _fading_query(frequencies, fade, model.settings.segment)
        query[slowest] = -COMMON_COST
        queries[head, :, 0] = query / (small * scaling)
    queries[cues, :, 0] = _fading_query(frequencies, CUE_FADE, model.settings.segment) / (
        small * scaling
    )
    for lag, head in enumerate(lags, 1):
        turned = torch.stack([(lag * frequencies).cos(), -(lag * frequencies).sin()])
        size = max(DROWN * layer.size_of("q_proj"), 10 / (small * scaling))
        queries[head, :, 0] = size * (turned * (frequencies > 0.03)).flatten()
    _set(adapters, "q_proj", constant[None], queries)

    # The group's last value channel is replaced by one whose fading mean is the cue.
    kept, last, cue = values[first, :-1], values[first, -1], layer.moments["cues"]
    root, scale = inverse_root(cue[:-2, :-2], ridge=1e-3), layer.size_of("v_proj")
    change = scale * root @ root @ cue[:-2, -2] - (last[:-1] + last[-1] * constant)
    channel = torch.zeros(groups, width, 1).double()
    channel[first, -1] = 1
    _set(adapters, "v_proj", change[None], channel)

    # The means go into the residual stream whitened, so that every rare token is distinct there.
    down = torch.zeros(count, width, heads, width).double()
    for code, head in zip(down, means, strict=True):
        code[:-1, head, :-1] = inverse_root(kept @ (rare / rare[-1, -1]) @ kept.T)
    down[0, -1, cues, -1] = CUE_SIZE / scale
    size = 0.5 * layer.stream_size * math.sqrt(layer.hidden / width)
    up = size * orthogonal(layer.hidden, count * width)
    _set(adapters, "o_proj", down.view(count * width, -1), up)
    adapters.requires_grad_(False)


def _fading_query(frequencies: Tensor, fade: float, longest: int) -> Tensor:
    """Return the query whose logit with a constant key falls by `fade` per token, to a floor."""
    distance = torch.arange(max(longest, round(2 * FLOOR / fade))).double()[:, None]
    logits, angles = -(fade * distance).clamp(max=FLOOR), distance * frequencies[:-1]
    waves = torch.cat([angles.cos(), -angles.sin()], 1)
    weights = torch.where(logits > -FLOOR, 1.0, 0.1).double()
    # Centred, since the softmax ignores what all logits share.
    waves, logits = (x - (weights * x).sum(0) / weights.sum() for x in (waves, logits))
    root = inverse_root(waves.T @ (weights * waves), ridge=1e-3)
    return F.pad((root @ root @ waves.T @ (weights * logits)).view(2, -1), (0, 1)).flatten()


def _set(adapters: Adapters, name: str, down: Tensor, up: Tensor) -> None:
    adapters.down[name].weight.zero_()[: len(down)] = down
    adapters.up[name].weight.zero_()[:, : len(down)] = up.flatten(0, -2) / adapters.scale
