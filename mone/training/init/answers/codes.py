"""What a memory stores of a token: a code, which an entry turns into a value."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.adapters import Attention
from mone.model.memory import LayerMemory
from mone.training.init.answers.located import Answer
from mone.training.init.answers.roles import STORING
from mone.training.init.linalg import inverse_root, principal_components


class Codebook(NamedTuple):
    encode: Tensor  # [rank, hidden], from the layer's normed input to channels of unit variance
    decode: Tensor  # [the attention's value width, rank]
    tokens: Tensor  # [V], sorted
    words: Tensor  # [V, rank]: each token's code, of length 1


class Inputs(NamedTuple):
    """The layer's mean input at each distinct token of each answer."""

    x: Tensor  # [N, hidden]
    tokens: Tensor  # [V], sorted
    kind: Tensor  # [N]: the index in `tokens`
    counts: Tensor  # [V]


def unit_recover(memory: LayerMemory, recover: Tensor) -> Tensor:
    """Scale the map [rank, hidden] from a read to its code, so that a lone write's is 1 long."""
    heads, _, dim, _ = memory.start.shape
    return F.normalize(recover) / memory.gate.mean() / ((heads - STORING.start) * dim / 2) ** 0.5


def copied_code(
    frozen: Attention, unembedding: Tensor, answers: list[Answer], most: int
) -> Codebook:
    """Code each token of the answers by its mean value in the head that copies it best."""
    inputs = _inputs(answers)
    weights = _weights(inputs, power=0.5)
    values = _by_token(inputs.x, inputs.kind)[0] @ frozen.v_proj.weight.double().T
    values = values - (weights * values).sum(0)
    values = values * _copied_channels(frozen, values, unembedding[inputs.tokens].double())
    return _codebook(inputs, values, weights, min(most, frozen.head_dim))


def unembedding_code(
    frozen: Attention, unembedding: Tensor, answers: list[Answer], most: int
) -> Codebook:
    """Code each token of the answers by its unembedding.

    Its value is what comes nearest to adding that unembedding, at a length of 1, to the stream.
    """
    inputs = _inputs(answers)
    weights = _weights(inputs, power=0.75)
    outputs = unembedding[inputs.tokens].double()
    outputs = outputs - (weights * outputs).sum(0)
    book = _codebook(inputs, outputs, weights, max(1, min(most, len(outputs) - 1)))
    return book._replace(decode=_values_for(frozen, book.decode))


def _inputs(answers: list[Answer]) -> Inputs:
    rows = [
        _by_token(each.written[each.is_answer], each.tokens[each.is_answer]) for each in answers
    ]
    x, tokens = (torch.cat(part) for part in zip(*rows, strict=True))
    return Inputs(x, *tokens.unique(return_inverse=True, return_counts=True))


def _weights(inputs: Inputs, power: float) -> Tensor:
    """Return [V, 1]. Under a `power` below 1, rare tokens count for more than their number."""
    weights = inputs.counts.double()[:, None] ** power
    return weights / weights.sum()


def _codebook(inputs: Inputs, vectors: Tensor, weights: Tensor, most: int) -> Codebook:
    """The code is the principal components of the tokens' centred `vectors` [V, width]."""
    x, tokens, kind, counts = inputs
    directions, deviations = principal_components(vectors.T @ (weights * vectors), most)
    words = F.normalize(vectors @ directions / deviations, dim=1)
    weighted = x * (weights / counts[:, None])[kind]
    root = inverse_root(weighted.T @ x, 1e-3)
    encode = len(deviations) ** 0.5 * words[kind].T @ weighted @ root @ root
    return Codebook(encode, directions * deviations, tokens, words.float())


def _by_token(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of x [N, hidden] for each distinct token, and those tokens."""
    distinct, kind, counts = tokens.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(distinct), x.shape[1]).double().index_add(0, kind, x.double())
    return sums / counts[:, None], distinct


def _copied_channels(frozen: Attention, values: Tensor, unembedding: Tensor) -> Tensor:
    """Mark the value channels of the head that most raises the logit of what it attends to."""
    values = values.unflatten(1, (-1, frozen.head_dim))  # [V, groups, K]
    groups = values.shape[1]
    logits = (unembedding - unembedding.mean(0)) @ frozen.o_proj.weight.double()
    raised = (logits.view(len(values), groups, -1, frozen.head_dim) * values[:, :, None]).sum(
        (0, 3)
    )
    return (torch.arange(groups) == raised.amax(1).argmax()).repeat_interleave(frozen.head_dim)


def _values_for(frozen: Attention, outputs: Tensor) -> Tensor:
    """Return values [value width, rank] that give about `outputs` [hidden, rank] in every head."""
    by_head = frozen.o_proj.weight.double().unflatten(1, (-1, frozen.head_dim))
    groups = frozen.v_proj.out_features // frozen.head_dim
    o_proj = by_head.unflatten(1, (groups, -1)).sum(2).flatten(1)  # [hidden, value width]
    root = inverse_root(o_proj.T @ o_proj)
    values = root @ root @ o_proj.T @ outputs
    return values / (o_proj @ values).norm() * outputs.shape[1] ** 0.5
