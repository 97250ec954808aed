"""A Bloom filter for each slot, of its words and pairs of words."""

import torch
from torch import Tensor

from mone.model.slots.lexicon import Words, mixed

BYTES, HASHES = 128, 2


def filter_of(words: Words, real: Tensor) -> Tensor:
    """Return uint8 [..., BYTES], for the words [..., R] of each run that are `real`."""
    places = _places(words).masked_fill(~real[..., None, None], 8 * BYTES).flatten(-3)
    bits = places.new_zeros(*real.shape[:-1], 8 * BYTES + 1, dtype=torch.uint8)
    bits = bits.scatter(-1, places, 1)[..., :-1].unflatten(-1, (BYTES, 8))
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits << shifts).sum(-1, dtype=torch.uint8)


def holds(filters: Tensor, words: Words) -> Tensor:
    """Return bool [..., 2, S]: whether each of S filters [S, BYTES] has a word, and its pair."""
    places = _places(words)
    bits = filters.T.contiguous()[places // 8] >> (places % 8).byte()[..., None]
    return (bits & 1).bool().all(-2)


def _places(words: Words) -> Tensor:
    """Return [..., 2, HASHES]."""
    hashes = torch.stack(words, -1)[..., None]
    return mixed(hashes, torch.arange(HASHES, device=hashes.device)) % (8 * BYTES)
