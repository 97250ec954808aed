"""What a memory stores of a token: a code of its unembedding."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.adapters import Attention
from mone.training.init.answers.located import Answer
from mone.training.init.linalg import inverse_root, principal_components

FREQUENCY_POWER = 0.75  # rare tokens count for more than their number


class Codebook(NamedTuple):
    encode: Tensor  # [rank, hidden], from the layer's normed input to channels of unit variance
    decode: Tensor  # [the attention's value width, rank], from a code of length 1
    tokens: Tensor  # [V], sorted
    words: Tensor  # [V, rank]: each token's code, of length 1


def token_code(
    frozen: Attention, unembedding: Tensor, answers: list[Answer], most: int
) -> Codebook:
    """Code each token of the answers by the principal components of its unembedding.

    Its value is what comes nearest to adding that unembedding, at a length of 1, to the stream.
    """
    rows = [
        _by_token(each.written[each.is_answer], each.tokens[each.is_answer]) for each in answers
    ]
    x = torch.cat([inputs for inputs, _ in rows])
    tokens, kind, counts = torch.cat([tokens for _, tokens in rows]).unique(True, True, True)
    weights = counts.double()[:, None] ** FREQUENCY_POWER
    weights = weights / weights.sum()
    outputs = unembedding[tokens].double()
    outputs = outputs - (weights * outputs).sum(0)
    width = max(1, min(most, len(tokens) - 1))
    directions, deviations = principal_components(outputs.T @ (weights * outputs), width)
    words = F.normalize(outputs @ directions / deviations, dim=1)
    weighted = x * (weights / counts[:, None])[kind]
    root = inverse_root(weighted.T @ x, 1e-3)
    encode = width**0.5 * words[kind].T @ weighted @ root @ root
    return Codebook(encode, _values_for(frozen, directions * deviations), tokens, words.float())


def _by_token(x: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of x [N, hidden] for each distinct token, and those tokens."""
    distinct, kind, counts = tokens.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(distinct), x.shape[1]).double().index_add(0, kind, x.double())
    return sums / counts[:, None], distinct


def _values_for(frozen: Attention, outputs: Tensor) -> Tensor:
    """Return values [value width, rank] that give about `outputs` [hidden, rank] in every head."""
    by_head = frozen.o_proj.weight.double().unflatten(1, (-1, frozen.head_dim))
    groups = frozen.v_proj.out_features // frozen.head_dim
    o_proj = by_head.unflatten(1, (groups, -1)).sum(2).flatten(1)  # [hidden, value width]
    root = inverse_root(o_proj.T @ o_proj)
    values = root @ root @ o_proj.T @ outputs
    return values / (o_proj @ values).norm() * outputs.shape[1] ** 0.5
