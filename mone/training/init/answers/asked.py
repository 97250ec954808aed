"""The memories' inputs on whole questions, which show where an answer is predicted."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.loss import IGNORED
from common.data.batches import NO_TOKEN
from mone.model.attention import Rotary
from mone.model.fast import FastMoNe
from mone.training.init.answers.excerpts import locate, recurs_in
from mone.training.init.examples import Examples
from mone.training.questions import split_questions


class Questions(NamedTuple):
    """One layer's normed inputs on whole questions and their answers, padded on the right."""

    x: Tensor  # [B, T, hidden]
    rotary: Rotary
    is_real: Tensor  # bool [B, T]
    is_target: Tensor  # the token predicts one of the answer
    is_located: Tensor  # and the context has that one
    recurs: list[bool]  # of each row, as in `Answer`
    stream_size: float  # the typical length of the residual stream there


def read_questions(model: FastMoNe, examples: Examples, total: int) -> dict[int, Questions]:
    """Return, by layer, the first question of each of the first `total` examples."""
    rows, recurs = [], []
    for number in range(total):
        tokens, targets, context = map(torch.tensor, examples[number])
        places = locate(examples.finder, context, targets)
        recurs.append(recurs_in(places))
        is_located = torch.isin(torch.arange(len(tokens)), places.columns)
        length = len(split_questions(tokens, targets != IGNORED)[0])
        rows.append(torch.stack([tokens, targets != IGNORED, is_located], 1)[:length])
    tokens, is_target, is_located = pad_sequence(rows, True, NO_TOKEN).unbind(2)
    positions = torch.arange(tokens.shape[1])[None]
    streams = model.run_layers(tokens, positions, {}, model.layers[-1])
    return {
        index: Questions(
            x=model.normed(index, streams[index]).float(),
            rotary=model.backbone.model.rotary_emb(streams[index].float(), positions),
            is_real=tokens != NO_TOKEN,
            is_target=is_target == 1,
            is_located=is_located == 1,
            recurs=recurs,
            stream_size=float(streams[index][is_target == 1].norm(dim=-1).median()),
        )
        for index in model.layers
    }
