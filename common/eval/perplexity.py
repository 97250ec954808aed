"""Perplexity on held-out text: over packed sequences, and by position in single documents."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from common.cache import cache_folder
from common.data.packed import TokenStream
from common.data.shards import find_files, local_shards
from common.data.token_cache import Holdout, TokenCache
from common.errors import UserError
from common.eval.evaluation import Cell, Output
from common.eval.language_model import LanguageModel
from common.eval.results import Row
from common.hashing import digest
from common.tasks.task import Request

DEFAULT_SAMPLES = 256
BUCKETS = 16


def perplexity(model: LanguageModel, request: Request) -> list[Cell]:
    """The sequences are spread evenly over the text, as validation's are."""
    request.chosen(["perplexity"])
    (stream, settings), cells = _text(model, request), []
    for length in request.lengths or [model.context]:
        model.require_fit(length, "A sequence")
        if not (available := stream.sequences(length)):
            raise UserError(
                f"The text has {len(stream):,} tokens, and one sequence takes {length + 1:,}.",
                "Give more with data.path=, or shorter eval.lengths.",
            )
        count = min(available, request.samples or DEFAULT_SAMPLES)
        starts = [index * available // count * length for index in range(count)]
        score = partial(_score_sequences, model, stream, starts, length)
        outputs, own = [Output(model.method, length)], settings | {"sequences": count}
        cells.append(Cell("perplexity", outputs, own, count, request.batch(length), score))
    return cells


def position(model: LanguageModel, request: Request) -> list[Cell]:
    """Every position averages the same documents. A row's length is the end of its bucket."""
    request.chosen(["position"])
    (stream, settings), cells = _text(model, request), []
    for length in request.lengths or [model.limit or 4 * model.context]:
        model.require_fit(length, "A document")
        documents = _long_documents(stream, model.prompts.tokenizer.end_id, length + 1)
        if not (starts := list(islice(documents, request.samples or DEFAULT_SAMPLES))):
            raise UserError(
                f"No held-out document has over {length:,} tokens.",
                "Give long documents with data.path=, or shorter eval.lengths.",
            )
        edges = bucket_edges(length)
        score = partial(_score_positions, model, stream, starts, edges)
        outputs, own = [Output(model.method, end) for end in edges[1:]], settings | {"to": length}
        cells.append(Cell("position", outputs, own, len(starts), request.batch(length), score))
    return cells


def bucket_edges(length: int) -> list[int]:
    return sorted({length * bucket // BUCKETS for bucket in range(BUCKETS + 1)})


def _text(model: LanguageModel, request: Request) -> tuple[TokenStream, Row]:
    if (path := request.data.get("path")) is not None:
        column = str(request.data["column"])
        shards = local_shards(find_files("data.path", path, column), column)
        cache = TokenCache(cache_folder(None), model.prompts.tokenizer, Holdout())
        cached = cache.load(shards)
        stream, fingerprint = TokenStream([s.kept for s in cached]), [s.digest for s in cached]
        return stream, model.settings | {"data": digest(fingerprint)}
    if model.held_out is None:
        raise UserError(
            "This model has no held-out text of its own.", "Add data.path=<file, folder or glob>."
        )
    source, prepared = model.held_out()
    return source.validation, model.settings | {"data": prepared[:32]}


def _long_documents(stream: TokenStream, end_id: int, least: int) -> Iterator[int]:
    """Yield where each document of at least `least` tokens starts."""
    for part, offset in zip(stream.parts, stream.starts, strict=False):
        ends = np.flatnonzero(part == end_id)
        starts = np.concatenate([[0], ends + 1])[:-1]
        yield from (offset + starts[ends - starts >= least]).tolist()


def _rows(stream: TokenStream, starts: list[int], length: int) -> Tensor:
    rows = [np.concatenate(stream.cut(start, start + length + 1).parts) for start in starts]
    return torch.from_numpy(np.stack(rows).astype(np.int64))


def _scores(model: LanguageModel, losses: Tensor, targets: Tensor) -> Row:
    # A character that the cut splits comes out as U+FFFD, and counts as one byte.
    text = model.prompts.tokenizer.decode(targets.tolist()).replace("\ufffd", "?")
    nats, size = float(losses.sum()), len(text.encode())
    return {"scores": {"perplexity": [nats, len(targets)], "bits_per_byte": [nats, size]}}


def _score_sequences(
    model: LanguageModel, stream: TokenStream, starts: list[int], length: int, indices: list[int]
) -> list[list[Row]]:
    return _score_positions(model, stream, starts, [0, length], indices)


def _score_positions(
    model: LanguageModel,
    stream: TokenStream,
    starts: list[int],
    edges: list[int],
    indices: list[int],
) -> list[list[Row]]:
    tokens = _rows(stream, [starts[index] for index in indices], edges[-1])
    losses = model.losses(tokens[:, :-1], tokens[:, 1:])
    return [
        [_scores(model, nats[a:b], targets[a:b]) for a, b in pairwise(edges)]
        for nats, targets in zip(losses, tokens[:, 1:], strict=True)
    ]
