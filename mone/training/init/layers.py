"""The memory layers, each with the bare backbone's activations on the examples' text."""

from collections.abc import Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import torch
from torch import Tensor

from common.base.terminal import progress_bar
from common.data.source import Sample
from mone.model.attention import MemoryAttention, Rotary
from mone.model.fast import FastMoNe
from mone.model.memory import LayerMemory
from mone.model.network import Streams
from mone.training.init.examples import Examples

TOKENS, FIRST_TOKENS = 8192, 512
TOKENS_AT_ONCE = 1024  # whose activations stay in a CPU's cache
SHORTEST_ROW, LONGEST_ROW = 16, 512


class Activations(NamedTuple):
    """One layer's normed inputs."""

    text: Tensor  # [B, T, hidden], on segments of typical text
    rotary: Rotary  # of those segments
    frequencies: Tensor  # of the backbone's rotary positions
    firsts: Tensor  # [N, 1, hidden], at tokens that each begin a text


class Layer(NamedTuple):
    number: int
    memory: LayerMemory
    attention: MemoryAttention
    seen: Activations


def layers_on_text(model: FastMoNe, examples: Examples, bar: bool) -> Iterator[Layer]:
    """`bar` shows the progress."""
    text = typical_text(model, examples)
    length = text.shape[1]
    decoder = model.backbone.model
    openers = _openers(decoder.embed_tokens.num_embeddings)
    rotary = decoder.rotary_emb(decoder.embed_tokens.weight, torch.arange(length)[None])
    layers = progress_bar(
        "Initializing", iterable=model.layers, unit="layer", leave=False, disable=not bar
    )
    inputs = zip(
        layers, bare_inputs(model, text), bare_inputs(model, openers[:, None]), strict=True
    )
    for index, x, firsts in inputs:
        seen = Activations(x, rotary, decoder.rotary_emb.inv_freq, firsts)
        yield Layer(index, model.papers_memory(index), decoder.layers[index].self_attn, seen)


def typical_text(model: FastMoNe, examples: Examples) -> Tensor:
    """Return some of the examples' tokens, as segments [B, T]."""
    length = min(max(model.settings.segment, SHORTEST_ROW), LONGEST_ROW)
    tokens = chain.from_iterable(_text_of(examples[index]) for index in count())
    return torch.tensor(list(islice(tokens, TOKENS - TOKENS % length))).view(-1, length)


def _openers(vocabulary: int) -> Tensor:
    """Return tokens from all over the vocabulary, and its first ones, which are the commonest."""
    spread = torch.linspace(0, vocabulary - 1, FIRST_TOKENS).long()
    return torch.cat([torch.arange(min(FIRST_TOKENS, vocabulary)), spread])


def _text_of(sample: Sample) -> list[int]:
    context = [] if sample.context is None else sample.context.tolist()
    return context or sample.input_ids.tolist()


def bare_inputs(model: FastMoNe, tokens: Tensor) -> Iterator[Tensor]:
    """Yield each memory's normed input in turn, as the bare backbone runs on `tokens` [B, T]."""
    positions = torch.arange(tokens.shape[1])[None]
    pieces = tokens.split(max(1, TOKENS_AT_ONCE // tokens.shape[1]))
    streams: list[Streams] = [{} for _ in pieces]
    for index in model.layers:
        streams = [
            {index: model.run_layers(piece, positions, {}, index, known)[index]}
            for piece, known in zip(pieces, streams, strict=True)
        ]
        yield model.normed(index, torch.cat([each[index] for each in streams]))
