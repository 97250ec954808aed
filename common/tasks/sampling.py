"""Taking a part of a large collection, in time or memory that does not grow with the whole."""

import heapq
import random
from collections.abc import Iterable, Iterator
from itertools import islice

from common.base.hashing import stable_hash
from common.base.terminal import progress_bar

RUNS = 2**13  # a sample consists of about this many runs of consecutive items


def spread_sample(items: Iterable[str], most: int, unit: str) -> list[str]:
    """Return all items, or if there are over `most`, runs of them from all over, in their order."""
    stream, size = iter(items), max(1, most // RUNS)
    kept: list[tuple[int, int, list[str]]] = []
    with progress_bar("Reading", unit=f" {unit}", unit_scale=True, delay=5) as progress:
        for place, run in enumerate(iter(lambda: list(islice(stream, size)), [])):
            add = heapq.heappush if len(kept) < most // size else heapq.heappushpop
            add(kept, (stable_hash(str(place)), place, run))
            progress.update(len(run))
    return [item for _, _, run in sorted(kept, key=lambda entry: entry[1]) for item in run]


def first_documents(documents: Iterable[list[str]], enough: int) -> list[str]:
    """Join the documents' items, up to the document that brings them to `enough`."""
    items: list[str] = []
    for document in documents:
        items += document
        if len(items) >= enough:
            break
    return items


def random_order(size: int, generator: random.Random) -> Iterator[int]:
    """Yield a permutation of range(size): Fisher and Yates's shuffle, only as far as it is read."""
    moved: dict[int, int] = {}
    for first in range(size):
        drawn = generator.randrange(first, size)
        yield moved.get(drawn, drawn)
        moved[drawn] = moved.get(first, first)
