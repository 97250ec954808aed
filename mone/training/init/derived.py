"""`init.name=backbone` and `answers`: the activations that `induction` and `fitting` work from."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain, count, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.base.loss import IGNORED
from common.base.terminal import progress_bar
from common.data.batches import NO_TOKEN
from common.data.source import Sample
from common.errors import UserError
from mone.model.fast import FastMoNe
from mone.schema.model import Init
from mone.training.answers import AnswerFinder
from mone.training.init.examples import Examples
from mone.training.init.fitting import ADDRESS_SIZE, fit_hidden_units, write_answers_alone
from mone.training.init.induction import Activations, addresses, start_memory
from mone.training.questions import split_questions

TOKENS = 8192
SHORTEST_ROW, LONGEST_ROW = 16, 512
# The inputs that the write rates are fitted to: of one context, and of all examples and layers.
KEPT_PER_EXAMPLE, KEPT_IN_ALL = 512, 2**20


class Answers(NamedTuple):
    """One layer's normed inputs around the answers of some examples."""

    written: Tensor  # [N, hidden], at an answer's token in the context
    asking: Tensor  # [N, hidden], at the token that predicts it
    tokens: Tensor  # [N]
    marked: Tensor  # [M, hidden], wherever an answer occurs in a context
    filler: Tensor  # [F, hidden], at the contexts' other tokens


@torch.no_grad()
def derive(model: FastMoNe, examples: Examples, init: Init, bar: bool = False) -> None:
    """Initialize every memory of `model`, on the CPU. `bar` shows the progress."""
    answers = _all_answers(model, examples, init.samples, bar) if init.name == "answers" else {}
    length = min(max(model.settings.segment, SHORTEST_ROW), LONGEST_ROW)
    tokens = chain.from_iterable(_text_of(examples[index]) for index in count())
    text = torch.tensor(list(islice(tokens, TOKENS - TOKENS % length))).view(-1, length)
    decoder, positions = model.backbone.model, torch.arange(length)[None]
    streams = {0: decoder.embed_tokens(text)}
    rotary, frequencies = decoder.rotary_emb(streams[0], positions), decoder.rotary_emb.inv_freq
    for index in progress_bar(
        "Initializing", iterable=model.layers, unit="layer", leave=False, disable=not bar
    ):
        streams = {index: model.run_layers(text, positions, {}, index, streams)[index]}
        memory, attention = model.memories[index], decoder.layers[index].self_attn
        x = model.normed(index, streams[index])
        start = partial(start_memory, memory, attention, frequencies)
        depth = (index + 1) / len(decoder.layers)
        with torch.autocast("cpu", enabled=False):
            if (own := answers.get(index)) is None:
                # The first token of a row is an attention sink, and unlike any other.
                written, asking = x[:, 2:].flatten(0, 1), x[:, 1:-1].flatten(0, 1)
                start(Activations(x, rotary, written, asking), init, depth)
                continue
            seen = Activations(x, rotary, own.written, own.asking)
            start(seen, init, depth, ADDRESS_SIZE)
            write_answers_alone(memory, own.marked, own.filler)
            fit_hidden_units(memory, *addresses(memory, attention.frozen, seen), own.tokens)


def _text_of(sample: Sample) -> list[int]:
    context = [] if sample.context is None else sample.context.tolist()
    return context or sample.input_ids.tolist()


def _all_answers(model: FastMoNe, examples: Examples, total: int, bar: bool) -> dict[int, Answers]:
    most_kept = min(KEPT_PER_EXAMPLE, max(1, KEPT_IN_ALL // (total * len(model.layers))))
    parts = defaultdict(list)
    for number in progress_bar(
        "Locating answers", iterable=range(total), unit="example", leave=False, disable=not bar
    ):
        for index, own in _answers_of(model, examples.finder, examples[number], most_kept).items():
            parts[index].append(own)
    answers = {i: Answers(*map(torch.cat, zip(*parts.pop(i), strict=True))) for i in model.layers}
    if len(answers[model.layers[0]].tokens) < 2:
        raise UserError(
            f"None of {total} training examples has its answer in its context.",
            "init.name=answers needs such answers. Set init.name=backbone.",
        )
    return answers


def _answers_of(
    model: FastMoNe, finder: AnswerFinder, sample: Sample, most_kept: int
) -> dict[int, Answers]:
    question, targets, context = map(torch.tensor, sample)
    places = finder(context[None], targets[None])
    sources = places.middle()
    kept = torch.randperm(len(context))[:most_kept]
    is_answer = places.in_context(1)[0, kept]
    marked, filler = kept[is_answer], kept[~is_answer]
    written = _inputs(model, context.split(model.settings.segment))
    asking = _inputs(model, split_questions(question, targets != IGNORED))
    return {
        i: Answers(x[sources], asking[i][places.columns], context[sources], x[marked], x[filler])
        for i, x in written.items()
    }


def _inputs(model: FastMoNe, texts: Sequence[Tensor]) -> dict[int, Tensor]:
    """Run each text through the bare backbone. Return the memories' inputs, joined: [N, hidden]."""
    tokens = pad_sequence(list(texts), batch_first=True, padding_value=NO_TOKEN)
    positions = torch.arange(tokens.shape[1])[None]
    real = tokens != NO_TOKEN
    streams = model.run_cached(tokens, positions, {}, model.layers[-1], writing=True)
    return {i: model.normed(i, streams[i][real]) for i in model.layers}
