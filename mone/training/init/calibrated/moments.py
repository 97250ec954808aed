"""The statistics of the frozen backbone from which a memory is calibrated.

Each is a sum of outer products of a vector that ends in a 1, so that it also holds the vector's sum
and count. With x a layer's normed input and e a token's output embedding, the vectors are:

    {layer}.inputs     x of every token
    {layer}.size       the root mean square of the residual stream, before the norm
    {layer}.pairs      x at an answer's token in the context, x where it is predicted, and e
    {layer}.tokens     x and e of every token of the context
    {layer}.embedded   the same, with `token_values`, but with the normed input embedding for x
    {layer}.rates      x, and 1 for an answer or -1 for filler
    {layer}.common     x of the tokens that many examples hold, weighted by nearness to an answer
    {layer}.rare       x of the other tokens
    {layer}.cues       a fading mean of x, and 1 for an answer or 0 for filler
    {layer}.locality   for each attention head, its mean weight on the last few tokens
    output.size        the size of the last layer's output
"""

import torch
from torch import Tensor

from common.base.loss import IGNORED
from common.data.batches import NO_TOKEN
from common.data.source import Sample
from mone.model.attention import rotate
from mone.model.network import MoNe
from mone.training.answers import AnswerFinder
from mone.training.questions import split_questions

Moments = dict[str, Tensor]
LAGS = 5
NEAR = 10.0  # tokens
CUE_FADE = 0.1  # per token of distance, in logits
# Beside an answer's token. Filler that has an answer's tokens, such as a year among needles of
# digits, is rare in a training example, and would swamp the memory of a long context.
FILLER_WEIGHT, LOOKALIKE_WEIGHT = 0.25, 30.0


@torch.no_grad()
def add_for_lookback(
    moments: Moments, model: MoNe, finder: AnswerFinder, sample: Sample, is_common: Tensor
) -> None:
    """Add one example to the statistics of the layer below the first memory.

    Args:
        is_common: bool [vocabulary].
    """
    question, targets, context = _tensors(model, sample)
    index = model.layers[0] - 1
    segment = model.settings.segment
    is_answers = finder(context[None], targets[None]).in_context(1)[0]
    answers = context[is_answers]
    streams = [piece[index] for piece in _segment_streams(model, context, index, adapted=False)]
    texts = zip(context.split(segment), is_answers.split(segment), streams, strict=True)
    asked = _streams(model, question, index, adapted=False)[index]
    for tokens, is_answer, stream in (*texts, (question, targets != IGNORED, asked)):
        x = model.normed(index, stream)
        common = is_common.to(tokens.device)[tokens]
        _add(moments, f"{index}.inputs", x)
        _add(moments, f"{index}.rare", x[~common])
        _add(moments, f"{index}.common", x[common], weights=_nearness(is_answer)[common])
        if tokens is not question:
            _add_cues(moments, f"{index}.cues", x, is_answer, torch.isin(tokens, answers))
        _add(moments, f"{index}.size", _median_size(stream))
        _add(moments, f"{index}.locality", _locality(model, index, x)[None])


@torch.no_grad()
def add_for_memory(
    moments: Moments, model: MoNe, finder: AnswerFinder, sample: Sample, apart: bool
) -> None:
    """Add one example to the statistics of every layer with trained parts.

    Args:
        apart: its questions are asked separately.
    """
    question, targets, context = _tensors(model, sample)
    places = finder(context[None], targets[None])
    sources = places.middle()
    is_answer = places.in_context(1)[0]
    trained = model.trained_layers()
    pieces = _segment_streams(model, context, trained[-1], model.settings.adapt_while_writing)
    questions = split_questions(question, targets != IGNORED) if apart else [question]
    parts = [_streams(model, tokens, trained[-1]) for tokens in questions]
    asked = {index: torch.cat([part[index] for part in parts]) for index in trained}
    embedded = model.backbone.lm_head.weight[context]
    weights = torch.where(torch.isin(context, context[is_answer]), LOOKALIKE_WEIGHT, FILLER_WEIGHT)
    weights[is_answer] = 1
    for index in trained:
        x = model.normed(index, torch.cat([piece[index] for piece in pieces]))
        y = model.normed(index, asked[index])
        _add(moments, f"{index}.inputs", torch.cat([x, y]))
        _add(moments, f"{index}.size", _median_size(asked[index]))
        if index in model.layers:
            _add(moments, f"{index}.pairs", x[sources], y[places.columns], embedded[sources])
            _add(moments, f"{index}.tokens", x, embedded)
            if (own := model.embeddings.normed(context)) is not None:
                _add(moments, f"{index}.embedded", own, embedded)
            _add(moments, f"{index}.rates", x, 2.0 * is_answer[:, None] - 1, weights=weights)
    if "output.size" not in moments:  # one example is enough, and this takes every layer
        depth = len(model.backbone.model.layers)
        output = _streams(model, question, depth)[depth]
        _add(moments, "output.size", _median_size(output))


def _add(moments: Moments, name: str, *parts: Tensor, weights: Tensor | None = None) -> None:
    rows = torch.cat([*parts, parts[0].new_ones(len(parts[0]), 1)], 1).float()
    outer = rows.T @ (rows if weights is None else rows * weights[:, None])
    moments[name] = moments.get(name, 0) + outer.cpu().double()


def _add_cues(moments: Moments, name: str, x: Tensor, is_answer: Tensor, alike: Tensor) -> None:
    """Filler near an answer is left out, as its mean is nearly the answer's."""
    positions = torch.arange(len(x), device=x.device)
    distance = positions[:, None] - positions
    means = (-CUE_FADE * distance).masked_fill(distance < 0, -torch.inf).softmax(1) @ x
    near = torch.maximum(_nearness(is_answer), _nearness(is_answer.flip(0)).flip(0)) > 0.1
    weights = torch.where(alike, LOOKALIKE_WEIGHT, FILLER_WEIGHT / 10 * ~near)
    _add(moments, name, means, is_answer[:, None].float(), weights=weights.where(~is_answer, 1))


def _tensors(model: MoNe, sample: Sample) -> list[Tensor]:
    return [torch.as_tensor(part, device=model.backbone.device).long() for part in sample]


def _streams(model: MoNe, tokens: Tensor, depth: int, adapted: bool = True) -> dict[int, Tensor]:
    positions = torch.arange(len(tokens), device=tokens.device)[None]
    attachments = model.attachments(None) if adapted else {}
    inputs = model.run_layers(tokens[None], positions, attachments, depth)
    return {index: x[0] for index, x in inputs.items()}


def _segment_streams(
    model: MoNe, context: Tensor, depth: int, adapted: bool
) -> list[dict[int, Tensor]]:
    windows = (segment.window[0] for segment in model.segments(context[None]))
    streams = (_streams(model, window[window != NO_TOKEN], depth, adapted) for window in windows)
    return [{index: x[model.settings.overlap :] for index, x in s.items()} for s in streams]


def _nearness(is_answer: Tensor) -> Tensor:
    """Return each token's weight by its distance to the next answer, whose heads must skip it."""
    positions = torch.arange(len(is_answer), device=is_answer.device).float()
    following = positions.where(is_answer, torch.inf).flip(0).cummin(0).values.flip(0)
    return ((positions - following) / NEAR).exp()


def _median_size(stream: Tensor) -> Tensor:
    """The median, since a pretrained model's first token can be a hundred times as large."""
    return stream.float().square().mean(1).sqrt().median().view(1, 1)


def _locality(model: MoNe, index: int, x: Tensor) -> Tensor:
    """Return [heads], from a layer's normed input x [T, hidden]."""
    decoder, positions = model.backbone.model, torch.arange(len(x), device=x.device)
    wrapper, rotary = decoder.layers[index].self_attn, decoder.rotary_emb(x, positions[None])
    q = rotate(wrapper.heads(wrapper.frozen.q_proj(x[None]), "q_norm"), *rotary)[0]
    k = rotate(wrapper.heads(wrapper.frozen.k_proj(x[None]), "k_norm"), *rotary)[0]
    distance = positions[:, None] - positions
    logits = wrapper.frozen.scaling * q @ k.repeat_interleave(len(q) // len(k), 0).mT
    weights = logits.masked_fill(distance < 0, -torch.inf).softmax(-1)
    return (weights * (distance <= LAGS)).sum(-1).mean(-1)
