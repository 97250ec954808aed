"""What a memory stores of a token: a code of what the attention would copy from it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mone.model.adapters import Attention
from mone.training.init.linalg import inverse_root
from mone.training.init.located import Answer


class Code(NamedTuple):
    """Its channels have unit variance, and the most important one comes last."""

    encode: Tensor  # [rank, hidden], from the layer's normed input
    decode: Tensor  # [the attention's value width, rank]


class Codebook(NamedTuple):
    code: Code
    tokens: Tensor  # [V], sorted
    words: Tensor  # [V, rank]: each token's code, of length 1


def principal_code(frozen: Attention, text: Tensor, most: int) -> Code:
    """Return the principal components of the attention's values on `text` [B, T, hidden]."""
    x = text.flatten(0, 1).double()
    weight = frozen.v_proj.weight.double()
    directions, deviations = _components(weight @ x.T.cov() @ weight.T, most)
    encode = directions.T @ weight / deviations[:, None]
    # An adapter has no bias to subtract the mean with, so the input's best constant stands in.
    root = inverse_root(x.T @ x / len(x), 1e-3)
    encode = encode - (encode @ x.mean(0)).outer(root @ root @ x.mean(0))
    return Code(encode, directions * deviations)


def token_code(
    frozen: Attention, unembedding: Tensor, answers: list[Answer], most: int
) -> Codebook:
    """Code each token of the answers by its mean value in the head that copies it best."""
    rows = [
        _by_token(each.written[each.is_answer], each.tokens[each.is_answer]) for each in answers
    ]
    x = torch.cat([inputs for inputs, _ in rows])
    tokens, kind, counts = torch.cat([tokens for _, tokens in rows]).unique(True, True, True)
    values = _by_token(x, kind)[0] @ frozen.v_proj.weight.double().T
    weights = counts.double().sqrt()[:, None]  # rare tokens count for more than their number
    weights = weights / weights.sum()
    values = values - (weights * values).sum(0)
    values = values * _copied_channels(frozen, values, unembedding[tokens].double())
    directions, deviations = _components(values.T @ (weights * values), min(most, frozen.head_dim))
    words = F.normalize(values @ directions / deviations, dim=1)
    weighted = x * (weights / counts[:, None])[kind]
    root = inverse_root(weighted.T @ x, 1e-3)
    encode = len(deviations) ** 0.5 * words[kind].T @ weighted @ root @ root
    return Codebook(Code(encode, directions * deviations), tokens, words.float())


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


def _components(covariance: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return at most `most` principal directions, and their deviations."""
    variances, directions = torch.linalg.eigh(covariance)
    floor = 1e-6 * float(variances[-1])
    return directions[:, -most:], variances[-most:].clamp(min=floor).sqrt()
