"""`init.name=backbone`: initial weights from the frozen backbone's activations on some text.

Before its first update, each memory is then a quiet induction head:

    addresses   a query finds the tokens whose predecessors resembled it, wherever they stand
    values      are what the attention itself would copy from such a token
    entries     hold that value, under a key that leaves them about 1% of the attention
    rates       are so low that eight segments add up, and the last does not displace the first

Only trained weights are set, and the layer's formulas stay the paper's. Sizes of reads are given
in units of the read that makes an entry's value as large as a token's.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.adapters import Attention
from mone.model.attention import Rotary
from mone.model.fast import FastMoNe
from mone.model.memory import LayerMemory
from mone.model.segments import TokenFeatures
from mone.schema.model import Init
from mone.training.init.constants import inverse_softplus
from mone.training.init.entries import Constant, ReadOut, constant_read, start_entries
from mone.training.init.entry_keys import quiet_key
from mone.training.init.examples import Examples
from mone.training.init.layers import Activations, Layer, layers_on_text
from mone.training.init.linalg import (
    canonical_codes,
    centred,
    covariance,
    inverse_root,
    orthogonal,
    principal_components,
    rms,
    set_adapter,
)

DOMINANCE = 10.0  # an adapter's output, as a multiple of its frozen projection's
LARGEST_TURN = 1.0  # radians over a segment, for a rotary channel that still holds an address
WRITE = 10.0  # what a key reads of its own write at rate 1
CONSTANT = 10.0  # the constant channel of every read
ROW_NORM, ANCHORS = 8.0, 8  # of W_out, and the number of hidden units that hold it
INNER_RATE = 4e-3  # the rate of W_in and W_gate, as a fraction of W_out's
# AdamW's steps have a fixed size, so it is an adapter's smaller factor that learns.
CODE_SIZE = 0.05  # of what the memory's own adapters project down to
UP_SIZE = 0.01  # of the upper factors of the entries' adapters

# The inputs [N, hidden] at tokens that are to be recalled, and at the tokens that predict them.
Pairs = tuple[Tensor, Tensor]


@torch.no_grad()
def start_from_backbone(model: FastMoNe, examples: Examples, init: Init, bar: bool) -> None:
    """Initialize every memory of `model`, on the CPU. `bar` shows the progress."""
    for layer in layers_on_text(model, examples, bar):
        with torch.autocast("cpu", enabled=False):
            _start_layer(layer, init, loudness_of(model, layer.number))


def loudness_of(model: FastMoNe, index: int) -> float:
    """Later layers amplify what an early one adds, and the memories' disturbances add up."""
    return (index + 1) / len(model.backbone.model.layers) / len(model.layers) ** 0.5


def _start_layer(layer: Layer, init: Init, loudness: float) -> None:
    memory, frozen, text = layer.memory, layer.attention.frozen, layer.seen.text
    encode, decode = _principal_code(frozen, text, code_width(memory, memory.settings.rank))
    # The first token of a row is an attention sink, and unlike any other.
    neighbours = text[:, 2:].flatten(0, 1), text[:, 1:-1].flatten(0, 1)
    recover = start_memory(layer, neighbours, encode, init)
    quiet = Constant(constant_read(memory, memory.settings.heads), quiet_key(layer))
    # A read of 1 gives a code of size 1.
    read_out = ReadOut(recover * CONSTANT / init.gate, decode, loudness, UP_SIZE, UP_SIZE)
    start_entries(memory, frozen, [quiet], read_out)


def start_memory(
    layer: Layer,
    pairs: Pairs,
    encode: Tensor,
    init: Init,
    code_size: float = CODE_SIZE,
    idle_heads: int = 0,
) -> Tensor:
    """Set all but the entries. Return the map from an ungated read to its code, [rank, hidden]."""
    _, memory, attention, seen = layer
    frozen = attention.frozen
    slow = slow_channels(memory, seen.frequencies)
    constant, channels = slow[:2], slow[2:]
    _start_addresses(layer, pairs, channels, code_size)
    _give_queries_a_constant(memory, frozen, seen, constant)
    recover = start_values(memory, frozen, seen, encode, code_size, idle_heads)
    _start_fast_weights(layer, pairs, channels, int(constant[0]))
    memory.rate.bias.view(-1, 3)[:, :2] = inverse_softplus(INNER_RATE * init.rate)
    return recover


def _principal_code(frozen: Attention, text: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return the maps to and from the principal components of the attention's values."""
    x = text.flatten(0, 1)
    weight = frozen.v_proj.weight.double()
    directions, deviations = principal_components(weight @ covariance(x) @ weight.T, most)
    return centred(directions.T @ weight / deviations[:, None], x), directions * deviations


def anywhere(x: Tensor, rotary: Rotary) -> TokenFeatures:
    """Return random positions in a segment for the tokens x [N, hidden]."""
    cos, sin = rotary
    places = torch.randint(cos.shape[1], (len(x),))
    return TokenFeatures(cos[0, places], sin[0, places])


def slow_channels(memory: LayerMemory, frequencies: Tensor) -> Tensor:
    """Return a head's channels that rotary positions hardly turn, the slowest pair first."""
    half = memory.start.shape[-1] // 2
    turns = frequencies.tile(half)[:half] * memory.settings.segment * memory.settings.rope
    count = max(int((turns <= LARGEST_TURN).sum()), half // 4, 2)
    pairs = turns.argsort(stable=True)[:count]
    return torch.stack([pairs, pairs + half], 1).flatten()


def _start_addresses(layer: Layer, pairs: Pairs, channels: Tensor, code_size: float) -> None:
    """Keys and queries are the canonical correlations of `pairs`."""
    memory, frozen, seen = layer.memory, layer.attention.frozen, layer.seen
    heads, _, dim, _ = memory.start.shape
    *codes, correlations = canonical_codes(*pairs)
    rank = min(memory.settings.rank, len(correlations))
    spread = torch.zeros(heads, dim, rank, dtype=torch.float64)
    for head in spread:  # each sees the code through a rotation of its own
        head[channels] = orthogonal(len(channels), rank) * correlations[:rank] ** 2
    spread = F.normalize(spread.flatten(0, 1), dim=1)
    for side, whole, x in zip("kq", codes, pairs, strict=True):
        name, code = f"{side}_proj", whole[:rank]
        size = dominant_size(frozen, name, seen)
        set_adapter(memory.own, name, code_size * code, size / code_size * spread)
        # Half a deviation above zero, the SiLU passes most of the code.
        shift = size * (spread.norm(dim=1) / 2 - spread @ code @ x.mean(0, dtype=torch.float64))
        getattr(memory, f"{side}_shift").copy_(shift)


def _give_queries_a_constant(
    memory: LayerMemory, frozen: Attention, seen: Activations, pair: Tensor
) -> None:
    """No key has this rotary pair, so what a query reads through it is never overwritten."""
    heads, _, dim, _ = memory.start.shape
    size = dominant_size(frozen, "q_proj", seen)
    memory.q_shift.view(heads, dim)[:, pair[0]] = size * math.sqrt(dim) / 4
    memory.k_shift.view(heads, dim)[:, pair] = -10 * dominant_size(frozen, "k_proj", seen)


def code_width(memory: LayerMemory, rank: int, idle_heads: int = 0) -> int:
    """Return the most channels that `start_values` can store with that rank."""
    heads, _, dim, _ = memory.start.shape
    return min(rank, (heads - idle_heads) * ((dim - 1) // 2))


def start_values(
    memory: LayerMemory,
    frozen: Attention,
    seen: Activations,
    encode: Tensor,
    code_size: float = CODE_SIZE,
    idle_heads: int = 0,
) -> Tensor:
    """Spread the code over the heads that are not idle. Return the map back, [rank, hidden]."""
    heads, _, dim, _ = memory.start.shape
    heads, half, rank = heads - idle_heads, (dim - 1) // 2, len(encode)
    # silu(z) - silu(-z) = z, so each channel is written twice. Channel 0 is left to the constant.
    repeats = heads * half / rank
    halves = orthogonal(heads * half, rank).view(heads, half, rank) * math.sqrt(repeats)
    padding = (0, 0, 1, dim - 1 - 2 * half, idle_heads, 0)
    pairs = F.pad(torch.cat([halves, -halves], 1), padding).flatten(0, 1)
    size = dominant_size(frozen, "v_proj", seen)
    set_adapter(memory.own, "v_proj", code_size * encode, size / code_size * pairs)
    return pairs.T / repeats / math.sqrt(2)


def _start_fast_weights(layer: Layer, pairs: Pairs, channels: Tensor, constant: int) -> None:
    """Unit 0 carries the constant, the next few hold the norms, and the others are written."""
    memory, frozen, seen = layer.memory, layer.attention.frozen, layer.seen
    dim = memory.start.shape[-1]
    written, asking = pairs
    keys = memory.keys(written, frozen.k_proj(written), anywhere(written, seen.rotary))
    queries = memory.queries(asking, frozen.q_proj(asking), anywhere(asking, seen.rotary))
    values = F.silu(memory.own.added_to(torch.zeros(()), "v_proj", written))
    value_norm = rms(values) * math.sqrt(dim)
    anchors = max(1, min(ANCHORS, dim // memory.settings.blocks // 4))  # all in the first block
    idle, live = slice(1, 1 + anchors), slice(1 + anchors, dim)
    for k, q, (w_in, w_gate, w_out) in zip(
        keys.unbind(1), queries.unbind(1), memory.start.zero_(), strict=True
    ):
        w_in[live, channels], w_gate[live, channels] = _features(k[:, channels], dim - 1 - anchors)
        hidden_norm = rms(F.silu(k @ w_in.T) * (k @ w_gate.T)) * math.sqrt(dim)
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


def dominant_size(frozen: Attention, name: str, seen: Activations) -> float:
    """An adapter this large outweighs its projection, and the SiLU after it acts as a ReLU."""
    return DOMINANCE * max(1.0, rms(getattr(frozen, name)(seen.text[0])))
