"""Cross-entropy that never holds the logits of a whole batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

IGNORED = -100
LOGITS_AT_ONCE = 2**26


class Score(NamedTuple):
    """Sums over the targets, so that batches of any size add up."""

    loss: Tensor  # nats
    correct: Tensor  # how many were the most likely token
    penalty: Tensor | None = None  # trained on with the loss, but not reported in it


def score_targets(hidden: Tensor, head: nn.Linear, targets: Tensor) -> Score:
    """Score `targets` [B, T], except the `IGNORED` ones, from `hidden` [B, T, width]."""
    rows = max(1, LOGITS_AT_ONCE // head.out_features)
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    if len(targets) <= rows:
        return Score(*_score_piece(head, hidden, targets))
    pieces = [
        checkpoint(_score_piece, head, *piece, use_reentrant=False, preserve_rng_state=False)
        for piece in zip(hidden.split(rows), targets.split(rows), strict=True)
    ]
    return Score(*(torch.stack(part).sum() for part in zip(*pieces, strict=True)))


def _score_piece(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    logits = head(hidden)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    return loss, (logits.argmax(-1) == targets).sum()
