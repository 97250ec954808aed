"""Tokenized shards on disk.

One folder per shard, named by a hash of all that its tokens depend on:

    kept.bin, held.bin   the tokens of the documents for training, and of those held out
    hashes.bin           each document's hash, as little-endian uint64
    shard.json           format, dtype, both token counts, and digests of the tokens and the hashes
"""

import hashlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from common.data.integrity import SoundStates, state_of, token_digest
from common.data.shards import Shard
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.files import read_json, write_json, written_aside
from common.hashing import digest, stable_hash

CACHE_FORMAT = 1
SIDES = ("kept", "held")
BATCH_CHARACTERS = 2**20
# The tokenizer uses every core on a batch. Threads fill the gaps: downloading, reading and writing.
WORKERS = min(7, max(1, (os.cpu_count() or 1) // 4))


def document_hash(text: str) -> int:
    """Hash the text, not an id: copies of a page have different ids, and must stay together."""
    return stable_hash(text)


@dataclass(frozen=True)
class Holdout:
    """The documents to keep from training: a share of all, by hash, and those listed."""

    share: float = 0.0
    listed: frozenset[int] = frozenset()

    def __contains__(self, document: Any) -> bool:
        return document < self.share * 2**64 or document in self.listed


@dataclass(frozen=True)
class CachedShard:
    kept: NDArray[Any]
    held: NDArray[Any]
    folder: Path
    digest: str

    @classmethod
    def open(cls, folder: Path) -> "CachedShard | None":
        """Map a shard's files into memory, or return None if any is missing or cut short."""
        try:
            header = read_json(folder / "shard.json")
            kept, held = (_map(folder / f"{side}.bin", header["dtype"]) for side in SIDES)
            counts = [len(kept), len(held), (folder / "hashes.bin").stat().st_size / 8]
            whole = counts == [header[key] for key in (*SIDES, "documents")]
            return cls(kept, held, folder, header["digest"]) if whole else None
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return None

    def hashes(self) -> list[int]:
        return np.fromfile(self.folder / "hashes.bin", "<u8").tolist()

    def matches_its_digests(self, holdout: Holdout, end_id: int) -> bool:
        """Read the whole shard."""
        hashes, header = self.hashes(), read_json(self.folder / "shard.json")
        # Where a header has no digest of the hashes, a zeroed one still shows.
        if 0 in hashes or header.get("hashes") not in (
            None,
            _file_digest(self.folder / "hashes.bin"),
        ):
            return False
        sides = {"kept": self.kept, "held": self.held}
        return token_digest(sides, hashes, holdout, end_id) == self.digest


class TokenCache:
    def __init__(self, folder: Path, tokenizer: Tokenizer, holdout: Holdout) -> None:
        self.folder, self.tokenizer, self.holdout = folder / "tokens", tokenizer, holdout
        self._stopping = threading.Event()
        self._sound = SoundStates(folder)
        self._damaged: set[str] = set()
        self._recipe = digest(
            [CACHE_FORMAT, tokenizer.fingerprint, holdout.share, sorted(holdout.listed)]
        )

    def load(self, shards: list[Shard], enough: float = float("inf")) -> list[CachedShard]:
        """Tokenize shards in order, where not yet cached, until `enough` tokens are kept.

        Those that are sure to be needed are begun early, by threads and by any other process
        that is waiting for the same corpus.
        """
        _allow_open_files(2 * len(shards))
        labels = [
            f"[{number}/{len(shards)}] {shard.name}" for number, shard in enumerate(shards, 1)
        ]
        cached: list[CachedShard] = []
        begun, pool = 1, ThreadPoolExecutor(WORKERS)
        self._stopping.clear()
        try:
            while enough > 0 and len(cached) < len(shards):
                cached.append(self._load(shards[len(cached)], enough, labels[len(cached)]))
                enough -= len(cached[-1].kept)
                largest = 1.1 * max(1, *(len(shard.kept) for shard in cached))
                sure = len(cached) + int(min(len(shards) - len(cached), max(0, enough) / largest))
                for index in range(max(begun, len(cached) + 1), sure):
                    pool.submit(self._begin_early, shards[index], labels[index])
                begun = max(begun, sure)
        except OSError as error:
            raise UserError(
                f"The token cache {self.folder} cannot be used: {error.strerror}.",
                "Make room there, or give another folder with data.cache_dir=.",
            ) from None
        finally:
            self._stopping.set()
            pool.shutdown(cancel_futures=True)
        return cached

    def _begin_early(self, shard: Shard, label: str) -> None:
        """An error stays in its future: the shard's turn will meet it again."""
        self._load(shard, float("inf"), label, wait=False)

    def _load(self, shard: Shard, enough: float, label: str, wait: bool = True) -> CachedShard:
        # A shard that was cut short has its own name, so that what a run reads does not depend
        # on what other runs have cached.
        key = digest([self._recipe, shard.identity])
        whole, cut = self.folder / key, self.folder / f"{key}-{enough}"

        def lookup() -> CachedShard | None:
            cached = CachedShard.open(whole)
            cached = cached if cached and len(cached.kept) <= enough else CachedShard.open(cut)
            return cached if cached and self._is_sound(cached, label) else None

        if cached := lookup():
            return cached
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f"{key}.lock", timeout=-1 if wait else 0):
            if not lookup():
                building = self.folder / f"{key}-new"
                with written_aside(building) as aside:
                    kept = self._write(aside, shard.documents(), enough, label)
                target = whole if kept <= enough else cut
                with written_aside(target) as aside:
                    building.replace(aside)
                self._sound.add(state_of(target))
        cached = lookup()
        assert cached is not None
        return cached

    def _is_sound(self, shard: CachedShard, label: str) -> bool:
        try:
            state = state_of(shard.folder)
            if state in self._damaged or state in self._sound:
                return state in self._sound
            print(f"Checking the cached tokens of {label}", file=sys.stderr)
            is_sound = shard.matches_its_digests(self.holdout, self.tokenizer.end_id)
        except (FileNotFoundError, UserError):  # another process is replacing it
            return False
        (self._sound if is_sound else self._damaged).add(state)
        if not is_sound:
            print(f"{shard.folder} is damaged, and is built again.", file=sys.stderr)
        return is_sound

    def _write(self, folder: Path, documents: Iterable[str], enough: float, label: str) -> int:
        """Write documents until more than `enough` tokens are kept, and return how many are."""
        folder.mkdir()
        counts = dict.fromkeys((*SIDES, "documents"), 0)
        hashed = hashlib.sha256()
        with (
            (folder / "kept.bin").open("wb") as kept,
            (folder / "held.bin").open("wb") as held,
            (folder / "hashes.bin").open("wb") as hashes,
            tqdm(desc=f"Tokenizing {label}", unit=" tokens", unit_scale=True) as progress,
        ):
            for text, tokens in self._tokenized(documents):
                document = document_hash(text)
                side, file = ("held", held) if document in self.holdout else ("kept", kept)
                file.write(tokens.data)
                hashes.write(document.to_bytes(8, "little"))
                hashed.update(side.encode() + tokens.tobytes())
                counts[side] += len(tokens)
                counts["documents"] += 1
                progress.update(len(tokens))
                if counts["kept"] > enough:
                    break
        header = {"format": CACHE_FORMAT, "dtype": self.tokenizer.dtype.str, **counts}
        header |= {"tokenizer": self.tokenizer.fingerprint, "digest": hashed.hexdigest()}
        header |= {"hashes": _file_digest(folder / "hashes.bin")}
        write_json(folder / "shard.json", header)
        return counts["kept"]

    def _tokenized(self, documents: Iterable[str]) -> Iterator[tuple[str, NDArray[Any]]]:
        batch, characters = [], 0
        for text in documents:
            if self._stopping.is_set():
                raise CancelledError
            batch.append(text)
            characters += len(text)
            if characters >= BATCH_CHARACTERS:
                yield from zip(batch, self.tokenizer.encode_documents(batch), strict=True)
                batch, characters = [], 0
        yield from zip(batch, self.tokenizer.encode_documents(batch), strict=True)


def _allow_open_files(more: int) -> None:
    """Each mapped file holds a descriptor, and the usual soft limit is as low as 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _map(path: Path, dtype: str) -> NDArray[Any]:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)
