"""Perplexity on held-out text: over packed sequences, and by position in single documents."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from common.base.cache import cache_folder
from common.base.hashing import digest
from common.data.byte_counts import ByteCounter
from common.data.packed import PackedText, TokenStream
from common.data.shards import find_files, local_shards
from common.data.token_cache import Holdout, TokenCache
from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.runs.results import SEQUENCES, Row
from common.tasks.task import Request

DEFAULT_SAMPLES = 256
BUCKETS = 16
PLAIN = "lm"  # the rows' method, where a model just predicts the text


def perplexity(model: LanguageModel, request: Request) -> list[Cell]:
    """The sequences are spread evenly over the text, as validation's are."""
    request.chosen(["perplexity"])
    return [cell for text in _texts(model, request) for cell in _packed(model, request, *text)]


def position(model: LanguageModel, request: Request) -> list[Cell]:
    """Every position averages the same documents. A row's length is the end of its bucket."""
    request.chosen(["position"])
    return [cell for text in _texts(model, request) for cell in _by_position(model, request, *text)]


def _packed(
    model: LanguageModel, request: Request, stream: TokenStream, settings: Row
) -> list[Cell]:
    cells = []
    counter = ByteCounter(model.prompts.tokenizer)
    for length in request.lengths or [model.context]:
        model.require_fit(length, "A sequence")
        if not (available := stream.sequences(length)):
            raise UserError(
                f"The text has {len(stream):,} tokens, and one sequence takes {length + 1:,}.",
                "Give more with data.path=, or shorter eval.lengths.",
            )
        count = min(available, request.samples or DEFAULT_SAMPLES)
        starts = [index * available // count * length for index in range(count)]
        score = partial(_score, model, counter, stream, starts, [0, length])
        outputs, own = [Output(_label(model), length)], settings | {SEQUENCES: count}
        cells.append(Cell("perplexity", outputs, own, count, request.batch(length), score))
    return cells


def _by_position(
    model: LanguageModel, request: Request, stream: TokenStream, settings: Row
) -> list[Cell]:
    cells = []
    counter = ByteCounter(model.prompts.tokenizer)
    for length in request.lengths or [model.limit or 4 * model.context]:
        model.require_fit(length, "A document")
        documents = _long_documents(stream, model.prompts.tokenizer.end_id, length + 1)
        if not (starts := list(islice(documents, request.samples or DEFAULT_SAMPLES))):
            raise UserError(
                f"No held-out document has over {length:,} tokens.",
                "Give long documents with data.path=, or shorter eval.lengths.",
            )
        edges = bucket_edges(length)
        score = partial(_score, model, counter, stream, starts, edges)
        outputs = [Output(_label(model), end) for end in edges[1:]]
        own = settings | {"to": length}
        cells.append(Cell("position", outputs, own, len(starts), request.batch(length), score))
    return cells


def bucket_edges(length: int) -> list[int]:
    return sorted({length * bucket // BUCKETS for bucket in range(BUCKETS + 1)})


def _label(model: LanguageModel) -> str:
    return PLAIN if model.method == "icl" else model.method


def _texts(model: LanguageModel, request: Request) -> list[tuple[TokenStream, Row]]:
    """Return the text to score with its settings, or that of each corpus in a mixture."""
    settings = dict(model.settings)
    if (path := request.data.get("path")) is not None:
        column = request.data.get("column") or "text"
        shards = local_shards(find_files("data.path", path, column, held_out=True), column)
        cache = TokenCache(cache_folder(None), model.prompts.tokenizer, Holdout())
        cached = cache.load(shards)
        stream, fingerprint = TokenStream([s.kept for s in cached]), [s.digest for s in cached]
        return [(stream, settings | {"data": digest(fingerprint)})]
    if model.held_out is None:
        raise UserError(
            "This model has no held-out text of its own.", "Add data.path=<file, folder or glob>."
        )
    source, prepared = model.held_out()
    sources = {name: part.source for name, part in source.parts().items()} or {"": source}
    texts = {name: own.validation for name, own in sources.items() if isinstance(own, PackedText)}
    if not texts:
        raise UserError("This model was trained on no plain text.", "Give some as data.path=.")
    print(f"Data: {sum(map(len, texts.values())):,} tokens held out from training", file=sys.stderr)
    settings |= {"data": prepared[:32]}
    return [(text, settings | ({"part": name} if name else {})) for name, text in texts.items()]


def _long_documents(stream: TokenStream, end_id: int, least: int) -> Iterator[int]:
    """Yield where each document of at least `least` tokens starts."""
    for part, offset in zip(stream.parts, stream.starts, strict=False):
        ends = np.flatnonzero(part == end_id)
        starts = np.concatenate([[0], ends + 1])[:-1]
        yield from (offset + starts[ends - starts >= least]).tolist()


def _row(
    model: LanguageModel, counter: ByteCounter, stream: TokenStream, start: int, length: int
) -> NDArray[np.int64]:
    """Return [3, length + 1]: the tokens, their bytes, and whether they are the text's own.

    A model's start token begins the row and each document in it, and is not scored.
    """
    before = min(start, 1)  # which tells whether a document begins here
    tokens = np.concatenate(stream.cut(start - before, start + length + 1).parts).astype(np.int64)
    row = np.stack([tokens, counter(tokens), np.ones_like(tokens)])[:, before:]
    end = model.prompts.tokenizer.end_id
    for token in model.prompts.start[::-1]:
        later = np.flatnonzero((row[0] == end) & (token != end)) + 1
        row = np.insert(row, [0, *later], [[token], [0], [0]], axis=1)
    return row[:, : length + 1]


def _score(
    model: LanguageModel,
    counter: ByteCounter,
    stream: TokenStream,
    starts: list[int],
    edges: list[int],
    indices: list[int],
) -> list[list[Row]]:
    rows = [_row(model, counter, stream, starts[index], edges[-1]) for index in indices]
    tokens, sizes, own = torch.from_numpy(np.stack(rows, 1))  # each [B, T + 1]
    nats = model.losses(tokens[:, :-1], tokens[:, 1:]) * own[:, 1:]
    return [
        [_sample(*(float(x[a:b].sum()) for x in row)) for a, b in pairwise(edges)]
        for row in zip(nats, own[:, 1:], sizes[:, 1:], strict=True)
    ]


def _sample(nats: float, tokens: float, size: float) -> Row:
    return {"scores": {"perplexity": [nats, int(tokens)], "bits_per_byte": [nats, int(size)]}}
