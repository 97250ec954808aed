"""Each token's loss in long sequences, with the logits of only `piece` positions at a time.

`inputs` and `targets` are [B, T]. So is the result, in nats, as float64 on the CPU.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel


def losses_in_pieces(model: PreTrainedModel, inputs: Tensor, targets: Tensor, piece: int) -> Tensor:
    """For a model whose cache is exact. A recurrent one then takes constant memory."""
    cache, parts = None, []
    for tokens, wanted in zip(inputs.split(piece, 1), targets.split(piece, 1), strict=True):
        output = model(tokens, cache=cache, use_cache=True)
        cache = output.cache
        parts.append(_nats(output.logits, wanted))
    return torch.cat(parts, 1)


def losses_of_one_pass(
    model: PreTrainedModel, inputs: Tensor, targets: Tensor, piece: int
) -> Tensor:
    """For any model: the layers run once over the whole input, and only the head runs in pieces.

    A cache would not work: Mamba's resets on an input of several tokens, and some rotary
    frequencies depend on the input's length.
    """
    head, held = model.get_output_embeddings(), []

    def hold_back(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        held.append(arguments[0])  # [B, T, width]
        return arguments[0][:, :piece]

    with head.register_forward_pre_hook(hold_back):
        logits = model(inputs, use_cache=False).logits
    parts = [_nats(logits, targets[:, : logits.shape[1]])]
    for first in range(logits.shape[1], inputs.shape[1], piece):
        hidden = held[0][:, first : first + piece]
        # Through the model's own forward, which may scale or cap the head's output.
        with head.register_forward_pre_hook(lambda *_, hidden=hidden: hidden):
            logits = model(inputs[:, :1], use_cache=False).logits
        parts.append(_nats(logits, targets[:, first : first + piece]))
    return torch.cat(parts, 1)


def losses_by_document(
    losses: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, targets: Tensor, end_id: int
) -> Tensor:
    """Score each document of each row alone. As in training, an end token begins the next one."""
    rows = []
    for tokens, wanted in zip(inputs, targets, strict=True):
        starts = ((tokens[1:] == end_id).nonzero()[:, 0] + 1).tolist()
        documents = zip(tokens.tensor_split(starts), wanted.tensor_split(starts), strict=True)
        rows.append(torch.cat([losses(x[None], y[None]) for x, y in documents], 1))
    return torch.cat(rows)


def _nats(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view_as(targets).cpu().double()
