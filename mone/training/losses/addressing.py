"""`loss.addressing`: what a memory would score with an ideal read-out.

It teaches the keys, queries and write rates directly. The loss on the answer reaches them only
through the attention and every later layer.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.batches import NO_TOKEN
from mone.model.network import MoNe
from mone.model.segments import TokenFeatures
from mone.training.answers import AnswerFinder, Places
from mone.training.losses.forward import ForwardPass

PLACE_SHARPNESS = 20.0  # the logit of a key that equals its query
SHARPNESS = 12.0  # the logit of a token that is all that a query recalls
# Rate logits are drawn to this for an answer, and below its negative for filler. Softplus then
# leaves 128K tokens of filler less weight than one answer, even if they miss the mark by half.
RATE_LOGIT = 24.0


def addressing_loss(
    model: MoNe, batch: ForwardPass, finder: AnswerFinder, silence_filler: bool
) -> Tensor:
    """Return the loss of the targets that occur in their contexts, averaged over the layers."""
    context, traces = batch.context, batch.traces
    places = finder(context, batch.targets)
    at = places.rows, places.columns
    is_answer = places.in_context(len(context))
    real = context != NO_TOKEN
    written_at = torch.cat([trace.positions.flatten() for trace in traces])[: context.shape[1]]
    asked_at = batch.asked.positions.expand_as(batch.targets)[at]
    rotary = model.backbone.model.rotary_emb
    losses = []
    for index in model.layers:
        memory = model.papers_memory(index)
        project = model.attention(index).project
        x = torch.cat([trace.inputs[index].flatten(1, 2) for trace in traces], 1)
        x = x[:, : context.shape[1]]
        keys = memory.keys(x, project("k_proj", x), TokenFeatures(*rotary(x, written_at[None])))
        y = model.normed(index, batch.asked.streams[index][at])[None]
        queries = memory.queries(
            y, project("q_proj", y), TokenFeatures(*rotary(y, asked_at[None]))
        )[0]
        logits = memory.rate(x).float().unflatten(-1, (-1, 3))[..., 2]  # those of W_out
        rates = F.softplus(logits) * real[..., None]
        hidden = partial(_hidden_units, memory.start)
        losses.append(
            place_loss(queries, keys, real, places)
            + recall_loss(hidden(queries), hidden(keys) * rates[..., None], context, places)
            + (rate_loss(logits, is_answer, real) if silence_filler else 0)
        )
    return torch.stack(losses).mean()


def place_loss(queries: Tensor, keys: Tensor, real: Tensor, places: Places) -> Tensor:
    """Of all written tokens, a query [A, H, D] must be nearest to its target's key [B, N, H, D]."""
    total, by_row = keys.new_zeros((), dtype=torch.float32), keys.unbind()
    for row in places.rows.unique().tolist():
        ours = places.rows == row
        cosines = queries[ours].flatten(1) @ by_row[row].flatten(1).T / keys.shape[2]
        chances = (PLACE_SHARPNESS * cosines.float()).masked_fill(~real[row], -torch.inf)
        right = chances.log_softmax(1).where(places.found[ours], -torch.inf)
        total = total - right.logsumexp(1).sum()
    return total


def recall_loss(queries: Tensor, keys: Tensor, context: Tensor, places: Places) -> Tensor:
    """Add up the query-key products of each token of the vocabulary, which must pick the target.

    Args:
        queries: [A, H, D].
        keys: [B, N, H, D], each times its rate.
    """
    total, by_row = keys.new_zeros(()), keys.unbind()
    for row in places.rows.unique().tolist():
        ours = places.rows == row
        tokens, kind = context[row].unique(return_inverse=True)
        by_token = keys.new_zeros(len(tokens), *keys.shape[2:]).index_add(0, kind, by_row[row])
        # Each head is normalised alone, as its read is.
        recalled = F.normalize(torch.einsum("ahd,whd->ahw", queries[ours], by_token), dim=-1)
        wanted = kind[places.found[ours].byte().argmax(1)]
        total = total + F.cross_entropy(SHARPNESS * recalled.mean(1), wanted, reduction="sum")
    return total


def rate_loss(logits: Tensor, is_answer: Tensor, real: Tensor) -> Tensor:
    """logits [B, N, H]; the others are bool [B, N]."""
    level = logits / RATE_LOGIT
    answers = F.leaky_relu(1 - level, 0.3).square().mean(-1) * is_answer  # too high matters less
    filler = (level + 1).relu().square().mean(-1) * (real & ~is_answer)
    return answers.sum() + filler.sum()


def _hidden_units(start: Tensor, unit: Tensor) -> Tensor:
    """Return what W_out is multiplied by, [..., H, D], at the initial weights."""
    a, b = torch.einsum("...hd,hmed->m...he", unit, start[:, :2])
    return (F.silu(a) * b).float()
