"""Initial weights for the paper's layer, from the frozen backbone's activations on some text.

Before its first update, each memory is then a quiet induction head:

    addresses   a query finds the tokens whose predecessors resembled it, wherever they stand
    values      are what the attention itself would copy from such a token
    entries     hold that value, under a key that leaves them about 1% of the attention
    rates       are so low that eight segments add up, and the last does not displace the first

Only trained weights are set, and the layer's formulas stay the paper's. Sizes of reads are given
in units of the read that makes an entry's value as large as a token's.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.adapters import Adapters, Attention
from mone.model.attention import MemoryAttention, Rotary
from mone.model.memory import LayerMemory
from mone.model.segments import TokenFeatures
from mone.schema.model import Init
from mone.training.init.constants import inverse_softplus
from mone.training.init.linalg import inverse_root, orthogonal
from mone.training.init.quiet_key import quiet_key
from mone.training.init.values import Code

DOMINANCE = 10.0  # an adapter's output, as a multiple of its frozen projection's
LARGEST_TURN = 1.0  # radians over a segment, for a rotary channel that still holds an address
WRITE = 10.0  # what a key reads of its own write at rate 1
CONSTANT = 10.0  # the constant channel of every read
ROW_NORM, ANCHORS = 8.0, 8  # of W_out, and the number of hidden units that hold it
INNER_RATE = 4e-3  # the rate of W_in and W_gate, as a fraction of W_out's
STORING = slice(1, None)  # the heads that `init.name=answers` writes to


class Sizes(NamedTuple):
    """AdamW's steps have a fixed size, so it is an adapter's smaller factor that learns."""

    code: float  # of what the memory's own adapters project down to
    key_up: float  # of the upper factors of the entries' adapters
    value_up: float
    full_read: float  # of a read that outweighs its constant
    idle_heads: int

    @classmethod
    def of(cls, init: Init, adapter_lr: float) -> "Sizes":
        if init.name != "answers":
            return cls(code=0.05, key_up=0.01, value_up=0.01, full_read=CONSTANT, idle_heads=0)
        # What was fitted should change slowly. The entries' factors are sized in steps, since one
        # that is smaller than it need be only inflates the gradient.
        step = max(adapter_lr, 5e-5)
        return cls(
            code=0.3,
            key_up=200 * step,
            value_up=25 * step,
            full_read=6.0,
            idle_heads=STORING.start,
        )


class Activations(NamedTuple):
    """One layer's normed inputs."""

    text: Tensor  # [B, T, hidden], on segments of typical text
    rotary: Rotary  # of those segments
    frequencies: Tensor  # of the backbone's rotary positions
    firsts: Tensor  # [N, 1, hidden], at tokens that each begin a text
    written: Tensor  # [N, hidden], at tokens that are to be recalled
    asking: Tensor  # [N, hidden], at the tokens that predict them


@torch.no_grad()
def start_memory(
    memory: LayerMemory,
    attention: MemoryAttention,
    seen: Activations,
    code: Code,
    init: Init,
    sizes: Sizes,
    loudness: float,
) -> None:
    """Set the trained weights of one `LayerMemory`.

    Args:
        loudness: up to 1. With less, the entries start fainter and change more slowly.
    """
    frozen = attention.frozen
    slow = _slow_channels(memory, seen.frequencies)
    constant, channels = slow[:2], slow[2:]
    _start_addresses(memory, frozen, seen, channels, sizes.code)
    _give_queries_a_constant(memory, frozen, seen, constant)
    recover = _start_values(memory, frozen, seen, code.encode, sizes)
    _start_fast_weights(memory, frozen, seen, channels, int(constant[0]))
    memory.rate.bias.view(-1, 3)[:, :2] = inverse_softplus(INNER_RATE * init.rate)
    # A read of 1 gives a code of size 1.
    recover = recover * sizes.full_read / init.gate
    read = _constant_read(memory, init.gate, heads=sizes.idle_heads or memory.settings.heads)
    _start_entry_values(memory, frozen, read, loudness * recover, code.decode, sizes)
    reach = memory.settings.segment
    key = quiet_key(attention, seen.text, seen.firsts, seen.rotary, seen.frequencies, reach)
    _start_entry_keys(memory, frozen, read, key, recover, loudness / sizes.key_up)


def code_width(memory: LayerMemory, sizes: Sizes) -> int:
    """Return the most channels that the code of a value can have."""
    heads, _, dim, _ = memory.start.shape
    return min(memory.settings.rank, (heads - sizes.idle_heads) * ((dim - 1) // 2))


def anywhere(x: Tensor, rotary: Rotary) -> TokenFeatures:
    """Return random positions in a segment for the tokens x [N, hidden]."""
    cos, sin = rotary
    places = torch.randint(cos.shape[1], (len(x),))
    return TokenFeatures(cos[0, places], sin[0, places])


def _slow_channels(memory: LayerMemory, frequencies: Tensor) -> Tensor:
    """Return a head's channels that rotary positions hardly turn, the slowest pair first."""
    half = memory.start.shape[-1] // 2
    turns = frequencies.tile(half)[:half] * memory.settings.segment * memory.settings.rope
    count = max(int((turns <= LARGEST_TURN).sum()), half // 4, 2)
    pairs = turns.argsort(stable=True)[:count]
    return torch.stack([pairs, pairs + half], 1).flatten()


def _start_addresses(
    memory: LayerMemory, frozen: Attention, seen: Activations, channels: Tensor, code_size: float
) -> None:
    """Keys and queries are the canonical correlations between `written` and `asking`."""
    heads, _, dim, _ = memory.start.shape
    sides = [x.double() for x in (seen.written, seen.asking)]
    written, asking = (x - x.mean(0) for x in sides)
    roots = [inverse_root(x.T.cov()) for x in sides]
    cross = roots[0] @ written.T @ asking @ roots[1] / len(written)
    left, correlations, right = torch.linalg.svd(cross)
    rank = min(memory.settings.rank, len(correlations))
    spread = torch.zeros(heads, dim, rank, dtype=torch.float64)
    for head in spread:  # each sees the code through a rotation of its own
        head[channels] = orthogonal(len(channels), rank) * correlations[:rank] ** 2
    spread = F.normalize(spread.flatten(0, 1), dim=1)
    for side, turn, root, x in zip("kq", (left.T, right), roots, sides, strict=True):
        name, code = f"{side}_proj", turn[:rank] @ root
        size = _dominant_size(frozen, name, seen)
        _set_adapter(memory.own, name, code_size * code, size / code_size * spread)
        # Half a deviation above zero, the SiLU passes most of the code.
        shift = size * (spread.norm(dim=1) / 2 - spread @ code @ x.mean(0))
        getattr(memory, f"{side}_shift").copy_(shift)


def _give_queries_a_constant(
    memory: LayerMemory, frozen: Attention, seen: Activations, pair: Tensor
) -> None:
    """No key has this rotary pair, so what a query reads through it is never overwritten."""
    heads, _, dim, _ = memory.start.shape
    size = _dominant_size(frozen, "q_proj", seen)
    memory.q_shift.view(heads, dim)[:, pair[0]] = size * math.sqrt(dim) / 4
    memory.k_shift.view(heads, dim)[:, pair] = -10 * _dominant_size(frozen, "k_proj", seen)


def _start_values(
    memory: LayerMemory, frozen: Attention, seen: Activations, encode: Tensor, sizes: Sizes
) -> Tensor:
    """Spread the code over the heads that are not idle. Return the map back, [rank, hidden]."""
    heads, _, dim, _ = memory.start.shape
    heads, half, rank = heads - sizes.idle_heads, (dim - 1) // 2, len(encode)
    # silu(z) - silu(-z) = z, so each channel is written twice. Channel 0 is left to the constant.
    repeats = heads * half / rank
    halves = orthogonal(heads * half, rank).view(heads, half, rank) * math.sqrt(repeats)
    padding = (0, 0, 1, dim - 1 - 2 * half, sizes.idle_heads, 0)
    pairs = F.pad(torch.cat([halves, -halves], 1), padding).flatten(0, 1)
    size = _dominant_size(frozen, "v_proj", seen)
    _set_adapter(memory.own, "v_proj", sizes.code * encode, size / sizes.code * pairs)
    return pairs.T / repeats / math.sqrt(2)


def _start_fast_weights(
    memory: LayerMemory, frozen: Attention, seen: Activations, channels: Tensor, constant: int
) -> None:
    """Unit 0 carries the constant, the next few hold the norms, and the others are written."""
    dim = memory.start.shape[-1]
    written, asking = seen.written, seen.asking
    keys = memory.keys(written, frozen.k_proj(written), anywhere(written, seen.rotary))
    queries = memory.queries(asking, frozen.q_proj(asking), anywhere(asking, seen.rotary))
    values = F.silu(memory.own.added_to(torch.zeros(()), "v_proj", written))
    value_norm = _rms(values) * math.sqrt(dim)
    anchors = max(1, min(ANCHORS, dim // memory.settings.blocks // 4))  # all in the first block
    idle, live = slice(1, 1 + anchors), slice(1 + anchors, dim)
    for k, q, (w_in, w_gate, w_out) in zip(
        keys.unbind(1), queries.unbind(1), memory.start.zero_(), strict=True
    ):
        w_in[live, channels], w_gate[live, channels] = _features(k[:, channels], dim - 1 - anchors)
        hidden_norm = _rms(F.silu(k @ w_in.T) * (k @ w_gate.T)) * math.sqrt(dim)
        w_gate *= WRITE / value_norm / hidden_norm
        # Renormalization would keep a row of zeros at zero, and a random row is noise in each read.
        # So the rows' norms lie in units that are never active.
        w_out[1:, idle] = ROW_NORM * F.normalize(orthogonal(dim - 1, anchors), dim=1)
        w_in[0, constant], w_out[0, 0] = 1, ROW_NORM
        level = ROW_NORM * (F.silu(q[:, constant]) * q[:, constant]).mean()
        w_gate[0, constant] = CONSTANT * WRITE / value_norm / level


def _features(keys: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """Return rows of W_in and W_gate, under which unrelated `keys` [N, channels] hardly meet."""
    whiten = inverse_root((keys.T @ keys / len(keys)).double(), ridge=1.0)
    w_in, w_gate = ((orthogonal(units, len(whiten)) @ whiten).to(keys) for _ in range(2))
    w_in = w_in / (keys @ w_in.T).square().mean(0).sqrt()[:, None] / math.sqrt(units)
    # With a mean of zero in every unit, the writes of a long text do not pile up in one direction.
    mean = F.normalize(F.silu(keys @ w_in.T).T @ keys, dim=1)
    w_gate = w_gate - (w_gate * mean).sum(1, keepdim=True) * mean
    return w_in, w_gate / (keys @ w_gate.T).square().mean(0).sqrt()[:, None] / math.sqrt(units)


def _constant_read(memory: LayerMemory, gate: float, heads: int) -> Tensor:
    """Return what every query reads from the first `heads` of an unwritten memory, [hidden]."""
    dim = memory.start.shape[-1]
    read = torch.zeros(memory.settings.heads, dim)
    read[:heads, 0] = gate * math.sqrt(dim)
    return read.flatten()


def _start_entry_values(
    memory: LayerMemory,
    frozen: Attention,
    read: Tensor,
    recover: Tensor,
    decode: Tensor,
    sizes: Sizes,
) -> None:
    """Turn what was recalled into a value, and cancel what the frozen map makes of the constant."""
    factor = _rms(decode) / sizes.value_up
    # The smallest component comes last, where it gives way if the rank is short.
    down = torch.cat([read[None] / read.square().sum(), recover.flip(0)])
    up = torch.cat([-(frozen.v_proj.weight @ read)[:, None], decode.flip(1)], 1)
    scales = torch.tensor([1.0] + [factor] * len(recover))
    _set_adapter(memory.entries, "v_proj", scales[:, None] * down, up / scales)


def _start_entry_keys(
    memory: LayerMemory,
    frozen: Attention,
    read: Tensor,
    key: Tensor,
    recover: Tensor,
    pace: float,
) -> None:
    """Turn the reads' constant into `key`. What was recalled starts with no effect on it.

    Args:
        pace: the inverse size of the upper factor.
    """
    up = (key - frozen.k_proj(read))[:, None]
    factor = pace * _rms(up)
    down = factor * torch.cat([read[None] / read.square().sum(), 0.1 * recover])
    _set_adapter(memory.entries, "k_proj", down, F.pad(up / factor, (0, len(recover))))


def _dominant_size(frozen: Attention, name: str, seen: Activations) -> float:
    """An adapter this large outweighs its projection, and the SiLU after it acts as a ReLU."""
    return DOMINANCE * max(1.0, _rms(getattr(frozen, name)(seen.text[0])))


def _set_adapter(adapters: Adapters, name: str, down: Tensor, up: Tensor) -> None:
    """Make an adapter `up` @ `down`. Any further rank keeps LoRA's usual initialization."""
    rank = min(len(down), adapters.down[name].out_features)
    adapters.down[name].weight[:rank] = down[:rank]
    adapters.up[name].weight[:, :rank] = up[:, :rank] / adapters.scale


def _rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())
