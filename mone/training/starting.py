"""The activations that a run's start values come from: `memory.init=backbone` or `answers`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from common.tasks.mix import TaskMix
from common.tasks.source import TaskSource
from mone.model.network import MoNe
from mone.training.answers import AnswerFinder
from mone.training.calibrating import SEED
from mone.training.fitting import ADDRESS_SIZE, fit_hidden_units, write_answers_alone
from mone.training.questions import question_spans
from mone.training.start import Activations, addresses, start_memory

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
def set_start_values(model: MoNe, source: TaskSource | TaskMix, bar: bool = False) -> None:
    """Start every memory of `model` from training examples of `source`, which has its tokenizer."""
    answers = _all_answers(model, source, bar) if model.settings.init == "answers" else {}
    length = min(max(model.settings.segment, SHORTEST_ROW), LONGEST_ROW)
    tokens = chain.from_iterable(_text_of(sample) for sample in _samples(source))
    text = torch.tensor(list(islice(tokens, TOKENS - TOKENS % length))).view(-1, length)
    decoder, positions = model.backbone.model, torch.arange(length)[None]
    streams = {0: decoder.embed_tokens(text)}
    rotary, frequencies = decoder.rotary_emb(streams[0], positions), decoder.rotary_emb.inv_freq
    for index in progress_bar(
        "Setting start values", iterable=model.layers, unit="layer", leave=False, disable=not bar
    ):
        streams = {index: model.run_layers(text, positions, {}, index, streams)[index]}
        memory, attention = model.memories[str(index)], decoder.layers[index].self_attn
        x = decoder.layers[index].input_layernorm(streams[index])
        start = partial(start_memory, memory, attention, frequencies)
        depth = (index + 1) / len(decoder.layers)
        with torch.autocast("cpu", enabled=False):
            if (own := answers.get(index)) is None:
                # The first token of a row is an attention sink, and unlike any other.
                written, asking = x[:, 2:].flatten(0, 1), x[:, 1:-1].flatten(0, 1)
                start(Activations(x, rotary, written, asking), depth)
                continue
            seen = Activations(x, rotary, own.written, own.asking)
            start(seen, depth, ADDRESS_SIZE)
            write_answers_alone(memory, own.marked, own.filler)
            fit_hidden_units(memory, *addresses(memory, attention.frozen, seen), own.tokens)


def _samples(source: TaskSource | TaskMix) -> Iterator[Sample]:
    return (source.train_sample(SEED, source.easy_samples + index) for index in count())


def _text_of(sample: Sample) -> list[int]:
    context = [] if sample.context is None else sample.context.tolist()
    return context or sample.input_ids.tolist()


def _all_answers(model: MoNe, source: TaskSource | TaskMix, bar: bool) -> dict[int, Answers]:
    finder = AnswerFinder(source.prompts.tokenizer, source.answers_are_spans)
    examples, parts = model.settings.calibration_samples, defaultdict(list)
    for sample in progress_bar(
        "Locating answers",
        iterable=islice(_samples(source), examples),
        total=examples,
        unit="example",
        leave=False,
        disable=not bar,
    ):
        for index, own in _answers_of(model, finder, sample).items():
            parts[index].append(own)
    answers = {i: Answers(*map(torch.cat, zip(*parts.pop(i), strict=True))) for i in model.layers}
    if len(answers[model.layers[0]].tokens) < 2:
        raise UserError(
            f"None of {examples} training examples has its answer in its context.",
            "memory.init=answers needs such answers. Set memory.init=backbone.",
        )
    return answers


def _answers_of(model: MoNe, finder: AnswerFinder, sample: Sample) -> dict[int, Answers]:
    question, targets, context = map(torch.tensor, sample)
    places = finder(context[None], targets[None])
    # Of a word that the context repeats, the middle occurrence stands for all.
    occurrence = places.found.cumsum(1)
    sources = (2 * occurrence >= occurrence[:, -1:]).byte().argmax(1)
    share = max(1, KEPT_IN_ALL // (model.settings.calibration_samples * len(model.layers)))
    kept = torch.randperm(len(context))[: min(KEPT_PER_EXAMPLE, share)]
    is_answer = places.in_context(1)[0, kept]
    marked, filler = kept[is_answer], kept[~is_answer]
    starts = [start for _, start, _ in question_spans(targets[None] != IGNORED)[1:]]
    written = _inputs(model, context.split(model.settings.segment))
    asking = _inputs(model, question.tensor_split(starts))
    return {
        i: Answers(x[sources], asking[i][places.columns], context[sources], x[marked], x[filler])
        for i, x in written.items()
    }


def _inputs(model: MoNe, texts: Sequence[Tensor]) -> dict[int, Tensor]:
    """Run each text through the bare backbone. Return the memories' inputs, joined: [N, hidden]."""
    tokens = pad_sequence(list(texts), batch_first=True, padding_value=NO_TOKEN)
    positions = torch.arange(tokens.shape[1])[None]
    real = tokens != NO_TOKEN
    streams = model.run_cached(tokens, positions, {}, model.layers[-1], writing=True)
    layers = model.backbone.model.layers
    return {i: layers[i].input_layernorm(streams[i][real]) for i in model.layers}
