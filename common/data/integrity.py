"""Finding damage in a cached shard, without reading all of it at each start.

A shard's state is its header plus each file's size, timestamps and a few sampled blocks. The whole
shard is read only if that state has not been verified before. Each verified state is recorded as an
empty file, named by its hash.
"""

import hashlib
import zlib
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.base.cache import cache_folder
from common.base.files import read_json
from common.base.hashing import digest

# The sampled blocks catch damage that changes no timestamp, such as a tail lost by a file server.
PROBES, PROBE_BYTES = 8, 2**13
SCANNED_AT_ONCE = 2**22


def state_of(folder: Path) -> str:
    state: list[object] = [read_json(folder / "shard.json")]
    for name in ("kept.bin", "held.bin", "hashes.bin"):
        status = (folder / name).stat()
        state += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        with (folder / name).open("rb", buffering=0) as file:
            for probe in range(PROBES):
                file.seek(max(0, status.st_size - PROBE_BYTES) * probe // (PROBES - 1))
                state.append(zlib.crc32(file.read(PROBE_BYTES)))
    return digest(state)


class SoundStates:
    def __init__(self, cache: Path) -> None:
        # The second serves for a shared cache that this user cannot write to.
        self.folders = cache / "checked", cache_folder() / "checked"

    def __contains__(self, state: str) -> bool:
        return any((folder / state).exists() for folder in self.folders)

    def add(self, state: str) -> None:
        for folder in self.folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / state).touch()
                return


def token_digest(
    sides: dict[str, NDArray[np.integer]], hashes: list[int], holdout: Container[int], end_id: int
) -> str:
    """Recompute the shard's digest, which hashes each document after `kept` or `held`."""
    hashed = hashlib.sha256()
    for document, tokens in documents_in_order(sides, hashes, holdout, end_id):
        hashed.update(b"held" if document in holdout else b"kept")
        hashed.update(tokens.data)
    return hashed.hexdigest()


def documents_in_order(
    sides: dict[str, NDArray[np.integer]], hashes: list[int], holdout: Container[int], end_id: int
) -> Iterator[tuple[int, NDArray[np.integer]]]:
    """Yield each document's hash and tokens, as they were written."""
    order = ["held" if document in holdout else "kept" for document in hashes]
    documents = {
        side: split_documents(tokens, order.count(side), end_id) for side, tokens in sides.items()
    }
    for document, side in zip(hashes, order, strict=True):
        yield document, next(documents[side], np.empty(0, np.uint8))


def split_documents(
    tokens: NDArray[np.integer], count: int, end_id: int
) -> Iterator[NDArray[np.integer]]:
    """Yield up to `count` documents. The last is whatever is left, so it is never scanned."""
    tokens, start = np.asarray(tokens), 0  # slicing a memmap is slow
    ends = (
        at + end + 1
        for at in range(0, len(tokens), SCANNED_AT_ONCE)
        for end in np.flatnonzero(tokens[at : at + SCANNED_AT_ONCE] == end_id).tolist()
    )
    for _, end in zip(range(count - 1), ends, strict=False):
        yield tokens[start:end]
        start = end
    if count:
        yield tokens[start:]
