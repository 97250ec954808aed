"""What slots know of the vocabulary: each token's code, and the words that tokens form."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.data.batches import NO_TOKEN

CODE = 64  # the width of a token's code
PIECES = 16  # the most tokens of a word that its hash covers
MARKER = 16  # the most tokens that mark a prompt's end
PRIME = 2**31 - 1


class Words(NamedTuple):
    """Hashes at each token, which depend on no later token. Both are [..., T]."""

    single: Tensor  # of its word, up to that token
    pair: Tensor  # of that and the previous token's


class Lexicon(nn.Module):
    """Its tables are filled from the tokenizer when training starts, and stored with the model."""

    stems: Tensor  # [V]: equal for tokens that differ in case, spacing or their ending
    # bool [V, 3]: whether a token begins, and ends, within a word, and whether it is of a number
    joins: Tensor
    codes: Tensor  # [V, CODE], of length 1
    prompt_end: Tensor  # [MARKER], padded with `NO_TOKEN`
    unknown: Tensor  # the token with which a question is declined
    end: Tensor  # the token that ends an answer

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.register_buffer("stems", torch.arange(vocabulary, dtype=torch.int32))
        self.register_buffer("joins", torch.zeros(vocabulary, 3, dtype=torch.bool))
        self.register_buffer("codes", code_of(torch.arange(vocabulary), CODE), persistent=False)
        self.register_buffer("prompt_end", torch.zeros(MARKER, dtype=torch.long))
        self.register_buffer("unknown", torch.tensor(0))
        self.register_buffer("end", torch.tensor(0))

    def fill(
        self,
        stems: list[int],
        joins: list[tuple[bool, bool, bool]],
        marker: list[int],
        unknown: int,
        end: int,
    ) -> None:
        self.stems.copy_(torch.tensor(stems))
        self.joins.copy_(torch.tensor(joins))
        self.prompt_end.copy_(torch.tensor(([NO_TOKEN] * MARKER + marker)[-MARKER:]))
        self.unknown.fill_(unknown)
        self.end.fill_(end)

    def marker(self) -> list[int]:
        """Return the tokens in which every prompt ends."""
        return [token for token in self.prompt_end.tolist() if token != NO_TOKEN]

    def words(self, tokens: Tensor) -> Words:
        tokens = tokens.clamp(min=0)
        stems = self.stems[tokens].long()
        begins, ends, numeric = self.joins[tokens].unbind(-1)
        continues = (begins & previous(ends)) | (numeric & previous(numeric))
        single = stems
        for _ in range(PIECES - 1):
            single = mixed(previous(single), stems).where(continues, stems)
        return Words(single, mixed(single, previous(single) + 1))


def previous(x: Tensor, steps: int = 1) -> Tensor:
    """Shift the last axis, so that each place has what stood `steps` places before it."""
    return F.pad(x, (steps, 0))[..., : x.shape[-1]]


def mixed(first: Tensor, second: Tensor | int) -> Tensor:
    """Hash two integers below 2³¹ to one. Unlike a random generator, it is the same everywhere."""
    x = (first * 1_000_003 + second + 1) % PRIME
    for factor in (1_597_334_677, 1_103_515_245):
        x = (x ^ (x >> 15)) * factor % PRIME
    return x


def code_of(hashes: Tensor, width: int) -> Tensor:
    """Return pseudo-random vectors [..., width] of length 1."""
    channels = torch.arange(width, device=hashes.device)
    return F.normalize(mixed(hashes[..., None], channels) / PRIME - 0.5, dim=-1)
