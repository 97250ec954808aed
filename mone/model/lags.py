"""`memory.key_lags`: heads whose key is an earlier token's embedding instead of a learned one.

It is not part of the paper's method, and the lags must suit the wording of the needles.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def centred_words(
    embedding: nn.Embedding, mean: Tensor, tokens: Tensor, real: Tensor | None
) -> Tensor:
    """Return what lagged heads are addressed by, [..., T, hidden]. Padding gets zeros."""
    centred = embedding(tokens) - mean
    return centred if real is None else centred * real[..., None]


def with_lagged_heads(own: Tensor, words: Tensor | None, lags: list[int], sooner: int) -> Tensor:
    """Replace each lagged head of `own` [..., T, H, D] with the embedding `lag` tokens back.

    Args:
        words: of the whole text, whose last T tokens are those of `own`.
        sooner: 1 for a read, which predicts the next token and so looks back one token less.
    """
    assert words is not None, "With key_lags, a forward pass needs `words`."
    units = F.normalize(words.unflatten(-1, (len(lags), -1)), dim=-1).to(own.dtype)
    length = own.shape[-3]
    heads = [
        F.pad(word, (0, 0, lag, 0))[..., sooner : word.shape[-2] + sooner, :][..., -length:, :]
        if lag
        else usual
        for lag, usual, word in zip(lags, own.unbind(-2), units.unbind(-2), strict=True)
    ]
    return torch.stack(heads, -2)
