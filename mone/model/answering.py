"""The tokens that slots put in place of the backbone's predictions."""

from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.data.batches import NO_TOKEN
from mone.model.network import MoNe, State
from mone.model.slots.answers import Reading, prompt_before
from mone.model.state import mapped

CERTAINTY = 30.0  # the logit of a token of an answer, where all others have 0
Readings = dict[tuple[int, ...], Reading]  # by the state's row, and the tokens up to the answer


@torch.no_grad()
def answer_tokens(
    model: MoNe, state: State, readings: Readings, text: Tensor, real: Tensor, last: int
) -> Tensor:
    """Return [B, last]: the token after each of the last ones, or `NO_TOKEN` outside an answer.

    Args:
        state: with one row, or with one for each row of `text`.
        readings: those of the previous call with this state. This call's replace them.
        text: [B, N], of which the tokens that are not `real` are padding.
    """
    (index,), slots = model.layers, model.slots
    assert slots is not None
    rows = [row[is_real] for row, is_real in zip(text, real, strict=True)]
    places = (real.cumsum(1) - 1).where(real, -1)[:, -last:].tolist()
    prompts = {
        (number, column): prompt
        for number, tokens in enumerate(row.tolist() for row in rows)
        for column, place in enumerate(places[number])
        if (prompt := prompt_before(slots, tokens, place))
    }
    answers = torch.full_like(text[:, -last:], NO_TOKEN)
    if not (asked := sorted({number for number, _ in prompts})):
        return answers
    inputs = dict(zip(asked, _inputs(model, [rows[number] for number in asked]), strict=True))
    earlier = readings.copy()
    readings.clear()
    for (number, column), prompt in prompts.items():
        tokens, x, place = rows[number], inputs[number], places[number][column]
        row = number % len(state[index].runs)
        if (key := (row, *tokens[: prompt.stop].tolist())) not in earlier:
            ring = mapped(itemgetter(row), state)[index]
            earlier[key] = Reading(slots, ring, x[prompt], tokens[prompt])
        reading = readings[key] = earlier[key]
        answers[number, column] = reading.next_token(tokens[prompt.stop : place + 1], x[place])
    return answers


def with_answers(logits: Tensor, answers: Tensor) -> Tensor:
    """Make `logits` [B, T, V] all but certain of those `answers` [B, T] that are tokens."""
    is_answer = answers != NO_TOKEN
    certain = torch.zeros_like(logits[is_answer]).scatter(1, answers[is_answer][:, None], CERTAINTY)
    return logits.index_put((is_answer,), certain)


def _inputs(model: MoNe, rows: list[Tensor]) -> Tensor:
    """The memory's layer is an early one, so running up to it again costs little."""
    (index,), tokens = model.layers, pad_sequence(rows, batch_first=True)
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    streams = model.run_layers(tokens, positions, model.attachments(None), index)
    return model.normed(index, streams[index])
