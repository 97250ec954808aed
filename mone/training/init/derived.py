"""`init.name=backbone` and `answers`: the activations that `induction` and `fitting` work from."""

from collections.abc import Iterator
from itertools import chain, count, islice

import torch
from torch import Tensor

from common.base.terminal import progress_bar
from common.data.source import Sample
from mone.model.fast import FastMoNe
from mone.model.network import Streams
from mone.schema.model import Init
from mone.training.init.examples import Examples
from mone.training.init.fitting import fit_to_answers
from mone.training.init.induction import Activations, Sizes, code_width, start_memory
from mone.training.init.located import locate_answers
from mone.training.init.values import principal_code, token_code

TOKENS, FIRST_TOKENS = 8192, 512
SHORTEST_ROW, LONGEST_ROW = 16, 512


@torch.no_grad()
def derive(
    model: FastMoNe, examples: Examples, init: Init, sizes: Sizes, bar: bool = False
) -> None:
    """Initialize every memory of `model`, on the CPU. `bar` shows the progress."""
    answers = locate_answers(model, examples, init.samples, bar) if init.name == "answers" else {}
    length = min(max(model.settings.segment, SHORTEST_ROW), LONGEST_ROW)
    tokens = chain.from_iterable(_text_of(examples[index]) for index in count())
    text = torch.tensor(list(islice(tokens, TOKENS - TOKENS % length))).view(-1, length)
    decoder = model.backbone.model
    openers = _openers(decoder.embed_tokens.num_embeddings)
    rotary = decoder.rotary_emb(decoder.embed_tokens.weight, torch.arange(length)[None])
    frequencies = decoder.rotary_emb.inv_freq
    layers = progress_bar(
        "Initializing", iterable=model.layers, unit="layer", leave=False, disable=not bar
    )
    inputs = zip(layers, _inputs(model, text), _inputs(model, openers[:, None]), strict=True)
    for index, x, firsts in inputs:
        memory, attention = model.memories[index], decoder.layers[index].self_attn
        width = code_width(memory, sizes)
        # Later layers amplify what an early one adds, and the memories' disturbances add up.
        loudness = (index + 1) / len(decoder.layers) / len(model.layers) ** 0.5
        with torch.autocast("cpu", enabled=False):
            if own := answers.pop(index, None):
                book = token_code(attention.frozen, model.backbone.lm_head.weight, own, width)
                code = book.code
                written = torch.cat([answer.written[answer.sources] for answer in own]).float()
                asking = torch.cat([answer.asking for answer in own]).float()
            else:
                code = principal_code(attention.frozen, x, width)
                # The first token of a row is an attention sink, and unlike any other.
                written, asking = x[:, 2:].flatten(0, 1), x[:, 1:-1].flatten(0, 1)
            seen = Activations(x, rotary, frequencies, firsts, written, asking)
            start_memory(memory, attention, seen, code, init, sizes, loudness)
            if own:
                fit_to_answers(memory, attention.frozen, rotary, own, book)


def _openers(vocabulary: int) -> Tensor:
    """Return tokens from all over the vocabulary, and its first ones, which are the commonest."""
    spread = torch.linspace(0, vocabulary - 1, FIRST_TOKENS).long()
    return torch.cat([torch.arange(min(FIRST_TOKENS, vocabulary)), spread])


def _text_of(sample: Sample) -> list[int]:
    context = [] if sample.context is None else sample.context.tolist()
    return context or sample.input_ids.tolist()


def _inputs(model: FastMoNe, tokens: Tensor) -> Iterator[Tensor]:
    """Yield each memory's normed input in turn, as the bare backbone runs on `tokens` [B, T]."""
    positions = torch.arange(tokens.shape[1])[None]
    streams: Streams = {}
    for index in model.layers:
        streams = {index: model.run_layers(tokens, positions, {}, index, streams)[index]}
        yield model.normed(index, streams[index])
