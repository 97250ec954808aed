"""Holding out a fraction of the tokens, when document sizes vary too much to split by hash."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from common.data.integrity import split_documents
from common.data.token_cache import CachedShard, Holdout

Parts = list[NDArray[np.integer]]
# The held-out token count may differ from the requested one by this factor.
TOLERANCE = 2


def is_near(held: int, wanted: int) -> bool:
    return wanted / TOLERANCE <= held <= wanted * TOLERANCE


def split_by_tokens(
    shards: list[CachedShard], holdout: Holdout, wanted: int, context: int, end_id: int
) -> tuple[Parts, Parts]:
    """Return the tokens to train on, and about `wanted` to validate on.

    A document whose held-out fraction is longer than one sequence contributes its tail. Shorter
    documents make up the rest, whole and in hash order. Duplicates are cut at the same place, so
    that no text is in both splits.
    """
    documents = [pair for shard in shards for pair in _documents(shard, holdout, end_id)]
    copies = Counter(document for document, _ in documents)
    lengths = {document: len(tokens) for document, tokens in documents}
    shares = ((document, int(holdout.share * length)) for document, length in lengths.items())
    tails = {document: tail for document, tail in shares if tail > context}
    left = wanted - sum(tail * copies[document] for document, tail in tails.items())
    for document in sorted(lengths.keys() - tails.keys()):
        tail = min(lengths[document], left // copies[document])
        if tail == lengths[document] or tail > context:
            tails[document] = tail
            left -= tail * copies[document]
    cuts = [(tokens, len(tokens) - tails.get(document, 0)) for document, tokens in documents]
    return (
        [tokens[:cut] for tokens, cut in cuts if cut > 0],
        [tokens[cut:] for tokens, cut in cuts if cut < len(tokens)],
    )


def split_the_end(
    shards: list[CachedShard], holdout: Holdout, context: int, end_id: int
) -> tuple[Parts, Parts]:
    """Hold out the end of the distinct documents, and cut each of their copies at that place."""
    documents = [pair for shard in shards for pair in _documents(shard, holdout, end_id)]
    distinct = dict(documents)
    left = max(context + 1, int(holdout.share * sum(map(len, distinct.values()))))
    cuts = {}
    for document, tokens in reversed(distinct.items()):
        cuts[document] = max(0, len(tokens) - left)
        left -= len(tokens) - cuts[document]
    return (
        [tokens[: cuts[document]] for document, tokens in documents if cuts[document]],
        [tokens[cuts[each] :] for each, tokens in distinct.items() if cuts[each] < len(tokens)],
    )


def _documents(
    shard: CachedShard, holdout: Holdout, end_id: int
) -> Iterator[tuple[int, NDArray[np.integer]]]:
    hashes = shard.hashes()
    for tokens, is_held in ((shard.kept, False), (shard.held, True)):
        side = [document for document in hashes if (document in holdout) == is_held]
        yield from zip(side, split_documents(tokens, len(side), end_id), strict=True)
