"""Greedy answers from a bare backbone, with or without attachments."""

from typing import Any

from torch import Tensor
from transformers import Cache

from common.eval import decoding
from mone.model.attached import Attached, Words
from mone.model.attention import Attachment


def greedy(
    backbone: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    stop: set[int],
    attachments: dict[int, Attachment] | None = None,
    first: Tensor | int = 0,
    words: Words = lambda *_: None,
    cache: Cache | None = None,
) -> list[list[int]]:
    """Return each prompt's continuation. `Attached` and `decoding.greedy` explain the rest."""
    model = Attached(backbone, attachments, first, words)
    return decoding.greedy(model, prompts, max_new_tokens, stop, cache)


def prefill(
    backbone: Any, tokens: list[int], attachments: dict[int, Attachment] | None = None
) -> Cache:
    return decoding.prefill(Attached(backbone, attachments), tokens)
