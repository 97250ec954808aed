"""Greedy answers from any causal language model, through transformers' `generate`."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from common.base.device import changing_shapes, mixed_precision
from common.base.rotary import depends_on_length
from common.errors import UserError
from common.tasks.prompts import Prompts

# Silence the warning about exceeding the window: `Decoder.require_fit` checks the real limit.
logging.getLogger("transformers.generation.stopping_criteria").setLevel(logging.ERROR)

# With padding, attention takes a dense mask. For two prompts of 128K tokens that is about 100 GB.
LARGEST_MASK = 2**27  # elements
# A CPU pays for each token of padding, and a further batch costs it about as much as this many.
MOST_CPU_PADDING = 1024


@dataclass(frozen=True)
class Decoder:
    """A model, and how text goes into it and comes out.

    Args:
        model: its `generation_config` must be the default, as penalties would change the answers.
        stop: the tokens that end an answer.
        limit: the model's hard limit in tokens, as with learned position embeddings.
        takes_batches: whether a prompt gets the same answer in a padded batch as alone.
        strips: whether an answer to a question loses the white space around it.
    """

    model: Any
    prompts: Prompts
    stop: Collection[int]
    limit: int | None = None
    takes_batches: bool = True
    strips: bool = False

    def require_fit(self, tokens: int, what: str) -> None:
        if self.limit is not None and tokens > self.limit:
            raise UserError(
                f"{what} takes {tokens:,} tokens, and the model has {self.limit:,} positions.",
                "Give shorter eval.lengths.",
            )

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, cache: Cache | None = None
    ) -> list[str]:
        """Return the greedy continuation of each prompt, in at most `max_new_tokens`."""
        alone = [[row] for row in range(len(prompts))]
        answers: dict[int, list[int]] = {}
        for rows in batches_of(self.model, prompts) if self.takes_batches else alone:
            batch = [prompts[row] for row in rows]
            tokens = greedy(self.model, batch, max_new_tokens, self.stop, cache)
            answers |= zip(rows, tokens, strict=True)
        return [self.prompts.tokenizer.decode(answers[row]) for row in range(len(prompts))]

    def shown(self, text: str, is_completion: bool = False) -> str:
        """A completion keeps its white space, since a metric may read its first line alone."""
        return text.strip() if self.strips and not is_completion else text


def batches_of(model: Any, prompts: list[list[int]]) -> list[list[int]]:
    """Return the prompts' indices in batches, so that a long one does not pad many short ones."""
    if depends_on_length(model.config):
        return [[row] for row in range(len(prompts))]
    batches: list[list[int]] = []
    for row in sorted(range(len(prompts)), key=lambda row: -len(prompts[row])):
        if batches and _go_together([len(prompts[i]) for i in (*batches[-1], row)], model.device):
            batches[-1].append(row)
        else:
            batches.append([row])
    return [sorted(rows) for rows in batches]


def _go_together(lengths: list[int], device: torch.device) -> bool:
    padding = max(lengths) * len(lengths) - sum(lengths)
    if device.type == "cpu" and padding > MOST_CPU_PADDING:
        return False
    return not padding or len(lengths) * max(lengths) ** 2 <= LARGEST_MASK


@torch.inference_mode()
def greedy(
    model: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    stop: Collection[int],
    cache: Cache | None = None,
) -> list[list[int]]:
    """Return each prompt's continuation, up to a token of `stop`.

    A `cache` from `prefill` is the prefix of a single prompt. It is restored afterwards.
    """
    cached = 0 if cache is None else cache.get_seq_length()
    # `generate` wants the whole text, and reads none of the tokens that its cache covers.
    tokens, real = left_padded([[0] * cached + prompt for prompt in prompts], model.device)
    with mixed_precision(model.device), changing_shapes():
        output = model.generate(
            tokens,
            attention_mask=real,
            max_new_tokens=max_new_tokens,
            eos_token_id=sorted(stop) or None,
            pad_token_id=min(stop, default=None),
            do_sample=False,
            use_cache=True,
            **({} if cache is None else {"cache": cache}),
        )
    if cache is not None:
        cache.crop(cached - cache.get_seq_length())
    rows = output[:, tokens.shape[1] :].tolist()
    return [list(takewhile(lambda token: token not in stop, row)) for row in rows]


@torch.inference_mode()
def prefill(model: Any, tokens: list[int]) -> Cache:
    """Return the KV cache of `tokens`, which any number of prompts can continue."""
    with mixed_precision(model.device):
        inputs = torch.tensor([tokens], device=model.device)
        return model(inputs, use_cache=True, logits_to_keep=1).cache


def left_padded(prompts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the tokens [B, T], and which of them are real."""
    width = max(map(len, prompts))
    tokens = [[0] * (width - len(row)) + row for row in prompts]
    real = [[0] * (width - len(row)) + [1] * len(row) for row in prompts]
    return torch.tensor(tokens, device=device), torch.tensor(real, device=device)
