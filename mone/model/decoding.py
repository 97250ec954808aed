"""Greedy answers, with or without attachments."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from common.device import mixed_precision
from common.eval.language_model import left_padded
from mone.model.attention import Attachment


@torch.inference_mode()
def greedy(
    backbone: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    stop: set[int],
    attachments: dict[int, Attachment] | None = None,
    first: Tensor | int = 0,
    words: Callable[[Tensor, Tensor], Tensor | None] = lambda *_: None,
    cache: DynamicCache | None = None,
) -> list[list[int]]:
    """Return each prompt's continuation, up to a token of `stop`. Positions begin at `first`.

    With a memory attached, `words` is its model's. A `cache` from `prefill` stands before one
    prompt, and is left as it was.
    """
    device = backbone.device
    tokens, real = left_padded(prompts, device)
    cache, text = DynamicCache() if cache is None else cache, tokens
    cached = cache.get_seq_length()
    positions = (real.cumsum(1) - 1).clamp(min=0) + first + cached
    real = F.pad(real, (cached, 0), value=1)
    answers: list[list[int]] = [[] for _ in prompts]
    going = set(range(len(prompts)))
    for _ in range(max_new_tokens):
        extra = {"attachments": attachments, "words": words(text, real)} if attachments else {}
        with mixed_precision(device):
            output = backbone(
                tokens,
                real,
                position_ids=positions,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
                **extra,
            )
        tokens = output.logits.argmax(-1)
        for row, token in enumerate(tokens[:, 0].tolist()):
            if token in stop:
                going.discard(row)
            if row in going:
                answers[row].append(token)
        if not going:
            break
        text = torch.cat([text, tokens], 1)
        real, positions = torch.cat([real, torch.ones_like(tokens)], 1), positions[:, -1:] + 1
    if cached:
        cache.crop(cached - cache.get_seq_length())
    return answers


@torch.inference_mode()
def prefill(
    backbone: Any, tokens: list[int], attachments: dict[int, Attachment] | None = None
) -> DynamicCache:
    """Return the keys and values of `tokens`, for any number of prompts to go on from."""
    cache, extra = DynamicCache(), {"attachments": attachments} if attachments else {}
    with mixed_precision(backbone.device):
        inputs = torch.tensor([tokens], device=backbone.device)
        backbone.model(inputs, cache=cache, use_cache=True, **extra)
    return cache
