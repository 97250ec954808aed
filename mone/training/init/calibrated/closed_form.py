"""A working memory, in closed form from `Moments`.

    keys, queries   the canonical correlations between an answer's place and its prediction
    rates           a least-squares classifier of answers against filler
    fast weights    W_in and W_gate are random rotations, and only W_out is written, from zero
    values          a least-squares code of the token
    read-out        the last memory layer's o adapter turns that code into the token's logit
    suppression     with `copy_suppression`, a token's value in that layer is minus its code

A stored value is then weighed by about the square of its key's cosine with the query, so a key that
matches in only some respects adds little.
"""

import math

import torch
from torch import Tensor

from mone.model.memory import LayerMemory
from mone.model.network import MoNe
from mone.schema.model import Calibration
from mone.training.coordinates import place
from mone.training.init.calibrated.layer import DROWN, Layer
from mone.training.init.calibrated.moments import Moments
from mone.training.init.linalg import inverse_root, orthogonal
from mone.training.losses.addressing import RATE_LOGIT

LINEAR = 0.3  # the size of a key's channels before their SiLU, which is nearly linear there
SHUT = -40.0  # the logit of a rate that writes nothing
RATE_SPEED = 16.0  # filler that looks like an answer is rare, so the rates take large steps
ENTRY = 4.0  # the size of a memory entry's value, as a multiple of an ordinary one
SUPPRESSION = 6.0  # the same for the value that cancels a token that was already output
ANCHOR = 1e4  # far more than a context adds to a row of W_out
LOUDNESS = 10.0  # the read-out's size, as a multiple of the backbone's last hidden state


@torch.no_grad()
def set_weights(model: MoNe, moments: Moments, aids: Calibration) -> None:
    """Set the trained parts, and reparametrize them for training (see `coordinates`)."""
    for index in model.trained_layers():
        layer = Layer(model, index, moments)
        adapters = model.adapters[index]
        is_last = index == model.layers[-1]
        suppresses = is_last and aids.copy_suppression
        for name in adapters.up:
            if name == "v_proj" and suppresses:
                continue
            if name != "o_proj":
                layer.adapter(adapters, name, layer.size_of(name))
            elif not is_last:
                layer.adapter(adapters, name, layer.stream_size, reads="values")
        if index in model.layers:
            memory = model.papers_memory(index)
            _start_addresses(memory, layer)
            _start_rates(memory, layer, aids.silence_filler)
            # A lower memory has no read-out yet, and would only disturb the layers above it.
            place(memory, "gate", torch.full((layer.hidden,), float(is_last)), 0.1)
            code, said = _token_code(layer.for_values(), model, memory)
            into_values, gather = _start_values(memory, layer, code)
            if suppresses:
                size = SUPPRESSION * layer.size_of("v_proj")
                down = _of_input(code, layer)
                layer.adapter(adapters, "v_proj", size, down=down, up=-into_values)
            if is_last:
                size = LOUDNESS * float(moments["output.size"][0, -1])
                layer.adapter(adapters, "o_proj", size, reads="values", down=gather, up=said)


def _start_addresses(memory: LayerMemory, layer: Layer) -> None:
    heads, _, dim, _ = memory.start.shape
    hidden, pairs = layer.hidden, layer.moments["pairs"]
    mean = pairs[-1, :-1]
    covariance = pairs[:-1, :-1] - mean.outer(mean)
    written, asked = slice(hidden), slice(hidden, 2 * hidden)
    # Some of the layer's own covariance is the ridge, so that a few pairs cannot be fitted exactly.
    roots = [inverse_root(covariance[s, s] + 0.1 * layer.second) for s in (written, asked)]
    left, correlations, right = torch.linalg.svd(roots[0] @ covariance[written, asked] @ roots[1])
    rank = min(memory.settings.rank, hidden)
    # Each head sees the same code through its own rotation.
    spread = torch.cat([orthogonal(dim, rank) for _ in range(heads)]) * correlations[:rank] ** 4
    spread /= spread.square().sum(1).mean().sqrt()
    for side, root, turn, where in zip("kq", roots, (left.T, right), (written, asked), strict=True):
        name, down = f"{side}_proj", turn[:rank] @ root
        size = DROWN * layer.size_of(name)
        layer.adapter(memory.own, name, size, down=down, up=spread)
        place(memory, f"{side}_scale", torch.full((hidden,), LINEAR / size), 0.1 * LINEAR / size)
        place(memory, f"{side}_shift", -LINEAR * spread @ down @ mean[where], LINEAR)
    start = torch.stack([orthogonal(dim, dim) for _ in range(3 * heads)]).view(heads, 3, dim, dim)
    start[:, 2] = 0
    if memory.settings.renormalize and memory.settings.renormalize_output:
        # A row that starts at zero would be scaled back to zero. So one hidden unit is never
        # active, and holds the rows' norms.
        start[:, :2, -1], start[:, 2, :, -1] = 0, ANCHOR
    place(memory, "start", start, 1 / math.sqrt(dim))


def _start_rates(memory: LayerMemory, layer: Layer, silence_filler: bool) -> None:
    hidden, heads, moment = layer.hidden, memory.settings.heads, layer.moments["rates"]
    inputs = [*range(hidden), hidden + 1]
    root = inverse_root(moment[inputs][:, inputs])
    classifier = RATE_LOGIT * root @ root @ moment[inputs, hidden]
    weight, bias = torch.zeros(heads, 3, hidden).double(), torch.full((heads, 3), SHUT).double()
    if silence_filler:
        weight[:, 2], bias[:, 2] = classifier[:-1], classifier[-1]
        size = RATE_LOGIT * RATE_SPEED
    else:
        bias[:, 2] = memory.rate.bias[-1].item()
        size = RATE_SPEED
    layer.linear(memory.rate, weight.flatten(0, 1), bias.flatten(), size)
    for module in (memory.momentum, memory.token_gate):
        if module is not None:
            layer.linear(module, module.weight, module.bias, 1.0)


def _token_code(layer: Layer, model: MoNe, memory: LayerMemory) -> tuple[Tensor, Tensor]:
    """Return the maps from the layer's input to a code, and from that to a last hidden state."""
    heads, _, dim, _ = memory.start.shape
    hidden = layer.hidden
    rank = min(memory.settings.rank, layer.attention.v_proj.out_features, heads * (dim // 2))
    # x, e and 1, half from the answers and half from all tokens
    own = [*range(hidden), *range(2 * hidden, 3 * hidden + 1)]
    moment = layer.moments["tokens"]
    if "pairs" in layer.moments:
        moment = (layer.moments["pairs"][own][:, own] + moment) / 2
    # Whitened over the vocabulary, a token's embedding is nearest to itself.
    table = model.backbone.lm_head.weight.cpu().float()
    whiten, root = inverse_root(table.T.cov().double()), inverse_root(moment[:hidden, :hidden])
    cross = moment[hidden:-1, :hidden] - table.mean(0).double().outer(moment[-1, :hidden])
    left, strengths, right = torch.linalg.svd(whiten @ cross @ root)
    level = (strengths[:rank] / strengths[:rank].mean()).sqrt()
    # The final norm's weights scale each channel on its way to the logits.
    scales = model.backbone.model.norm.weight.cpu().double()
    undo = scales / (scales.square() + 1e-3 * scales.square().mean())
    said = undo[:, None] * whiten @ left[:, :rank] * level
    return level[:, None] * right[:rank] @ root, said / said.square().sum(1).mean().sqrt()


def _of_input(code: Tensor, layer: Layer) -> Tensor:
    """Return `code` as a map of the layer's input, where `token_values` made it the embedding's."""
    if (embedded := layer.moments.get("embedded")) is None:
        return code
    x, e, tokens = slice(layer.hidden), slice(layer.hidden, -1), layer.moments["tokens"]
    of_e, of_x = inverse_root(embedded[e, e], 1e-4), inverse_root(tokens[x, x], 1e-3)
    return code @ embedded[x, e] @ of_e @ of_e @ tokens[e, x] @ of_x @ of_x


def _start_values(memory: LayerMemory, layer: Layer, code: Tensor) -> tuple[Tensor, Tensor]:
    """Carry `code` through the memory and its entries.

    Returns:
        The map from the code to an entry's value, and that from the attention's output to the code.
    """
    heads, _, dim, _ = memory.start.shape
    attention, rank, half = layer.attention, len(code), dim // 2
    # silu(z) - silu(-z) = z, so each channel of the code is written twice.
    halves = orthogonal(heads * half, rank).view(heads, half, rank) * math.sqrt(heads * half / rank)
    pairs = torch.cat([halves, -halves, halves.new_zeros(heads, dim % 2, rank)], 1).flatten(0, 1)
    size, wide = layer.size_of("v_proj"), attention.v_proj.out_features
    source = layer.for_values()
    source.adapter(memory.own, "v_proj", DROWN * source.size_of("v_proj"), down=code, up=pairs)
    into_values = orthogonal(wide, rank) * math.sqrt(wide / rank)
    decode = pairs.T * rank / layer.hidden * math.sqrt(2)
    layer.adapter(memory.entries, "v_proj", ENTRY * size, "entries", down=decode, up=into_values)
    layer.adapter(memory.entries, "k_proj", layer.size_of("k_proj"), reads="entries")
    sharing = attention.o_proj.in_features // wide
    by_head = into_values.view(-1, attention.head_dim, rank).repeat_interleave(sharing, 0)
    return into_values, by_head.flatten(0, 1).T * rank / (wide * sharing * size)
