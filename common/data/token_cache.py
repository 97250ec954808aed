"""Tokenized shards on disk.

One folder per shard, named by a hash of all that its tokens depend on:

    kept.bin, held.bin   the tokens of the documents for training, and of those held out
    hashes.bin           each document's hash, as little-endian uint64
    shard.json           format, dtype, both token counts, and digests of the tokens and the hashes
"""

import hashlib
import math
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from common.base.atomic import write_json, written_aside
from common.base.files import read_json
from common.base.hashing import digest, stable_hash
from common.base.terminal import progress_bar
from common.data.integrity import SoundStates, documents_in_order, state_of, token_digest
from common.data.shards import Shard
from common.data.tokenizer import Tokenizer
from common.data.workers import pool_of
from common.errors import UserError

CACHE_FORMAT = 1
SIDES = ("kept", "held")
BATCH_CHARACTERS = 2**20

Documents = Iterator[tuple[int, NDArray[np.integer]]]  # each one's hash and tokens


def document_hash(text: str) -> int:
    """Hash the text, not an id: copies of a page have different ids, and must stay together."""
    return stable_hash(text)


@dataclass(frozen=True)
class Holdout:
    """The documents to keep from training: a share of all, by hash, and those listed."""

    share: float = 0.0
    listed: frozenset[int] = frozenset()

    def __contains__(self, document: object) -> bool:
        is_drawn = isinstance(document, int) and document < self.share * 2**64
        return is_drawn or document in self.listed


@dataclass(frozen=True)
class CachedShard:
    kept: NDArray[np.integer]
    held: NDArray[np.integer]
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

    def documents(self, holdout: Holdout, end_id: int) -> Documents:
        sides = {"kept": self.kept, "held": self.held}
        return documents_in_order(sides, self.hashes(), holdout, end_id)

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
        self._end = tokenizer.end_id
        self._stopping = threading.Event()
        self._sound = SoundStates(folder)
        self._damaged: set[str] = set()
        self._recipe = digest(
            [CACHE_FORMAT, tokenizer.fingerprint, holdout.share, sorted(holdout.listed)]
        )

    def __reduce__(self) -> tuple[object, ...]:
        return TokenCache, (self.folder.parent, self.tokenizer, self.holdout)

    def load(
        self, shards: list[Shard], enough: float = math.inf, workers: int = 1
    ) -> list[CachedShard]:
        """Tokenize shards in order, where not yet cached, until `enough` tokens are kept.

        After a cache miss, later shards that will certainly be needed are started early: by threads
        or `workers` processes, and by any other process that is waiting for the same corpus.
        """
        _allow_open_files(2 * len(shards))
        shards = [replace(s, name=f"[{n}/{len(shards)}] {s.name}") for n, s in enumerate(shards, 1)]
        cached: list[CachedShard] = []
        begun = 0
        self._stopping.clear()
        with self._disk_errors(), pool_of(min(workers, len(shards))) as pool:
            try:
                for index, shard in enumerate(shards):
                    if enough <= 0:
                        break
                    if not (found := self._find(shard, enough)):
                        sure = index + _sure_to_be_needed(cached, enough, len(shards) - index)
                        if sure > index + 1 and self._longer(self._key(shard), enough):
                            sure = index  # this one is known to suffice
                        is_working = self._begin(pool, shards[max(begun, index + 1) : sure])
                        begun = max(begun, sure) if is_working else len(shards)
                        found = self._build(shard, enough)
                    cached.append(found)
                    enough -= len(found.kept)
                    if workers > 1:
                        print(f"{shard.name}: {len(found.kept):,} tokens", file=sys.stderr)
            finally:
                self._stopping.set()
        return cached

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"The token cache {self.folder} cannot be used: {error.strerror}.",
                "Free some space there, or give another folder with data.cache_dir=.",
            ) from None

    def _begin(self, pool: Executor, shards: list[Shard]) -> bool:
        """Return whether the pool still works."""
        try:
            for shard in shards:
                pool.submit(self._begin_early, shard)
        except BrokenExecutor:
            print("A worker was killed, so this process continues alone.", file=sys.stderr)
            return False
        return True

    def _begin_early(self, shard: Shard) -> None:
        """Build a shard early. Errors are ignored here, and recur when the shard is needed."""
        if not self._find(shard, math.inf):
            self._build(shard, math.inf, wait=False)

    def _key(self, shard: Shard) -> str:
        return digest([self._recipe, shard.identity])

    def _find(self, shard: Shard, enough: float) -> CachedShard | None:
        # A shard that was cut short has its own name, so that what a run reads does not depend
        # on what other runs have cached.
        cached = CachedShard.open(self.folder / (key := self._key(shard)))
        if not cached or len(cached.kept) > enough:
            cached = CachedShard.open(self.folder / f"{key}-{enough}")
        return cached if cached and self._is_sound(cached, shard.name) else None

    def _build(self, shard: Shard, enough: float, wait: bool = True) -> CachedShard:
        key = self._key(shard)
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f"{key}.lock", timeout=-1 if wait else 0):
            if not self._find(shard, enough):
                if longer := self._longer(key, enough):
                    documents, doing = longer.documents(self.holdout, self._end), "Copying"
                else:
                    documents, doing = self._tokenized(shard.documents()), "Tokenizing"
                building = self.folder / f"{key}-new"
                with written_aside(building) as aside:
                    kept = self._write(aside, documents, enough, f"{doing} {shard.name}")
                target = self.folder / (key if kept <= enough else f"{key}-{enough}")
                with written_aside(target) as aside:
                    building.replace(aside)
                self._sound.add(state_of(target))
        cached = self._find(shard, enough)
        assert cached is not None
        return cached

    def _longer(self, key: str, enough: float) -> CachedShard | None:
        """Return a longer cached copy of the shard, so that its source need not be read again."""
        cuts = sorted(self.folder.glob(f"{key}-[0-9]*")) if enough < math.inf else []
        for cached in filter(None, map(CachedShard.open, [*cuts, self.folder / key])):
            if len(cached.kept) > enough and cached.matches_its_digests(self.holdout, self._end):
                return cached
        return None

    def _is_sound(self, shard: CachedShard, label: str) -> bool:
        try:
            state = state_of(shard.folder)
            if state in self._damaged or state in self._sound:
                return state in self._sound
            print(f"Checking the cached tokens of {label}", file=sys.stderr)
            is_sound = shard.matches_its_digests(self.holdout, self._end)
        except (FileNotFoundError, UserError):  # another process is replacing it
            return False
        (self._sound if is_sound else self._damaged).add(state)
        if not is_sound:
            print(f"{shard.folder} is damaged, and is built again.", file=sys.stderr)
        return is_sound

    def _write(self, folder: Path, documents: Documents, enough: float, label: str) -> int:
        """Write documents until more than `enough` tokens are kept, and return how many are."""
        folder.mkdir()
        counts = dict.fromkeys((*SIDES, "documents"), 0)
        hashed = hashlib.sha256()
        with (
            (folder / "kept.bin").open("wb") as kept,
            (folder / "held.bin").open("wb") as held,
            (folder / "hashes.bin").open("wb") as hashes,
            progress_bar(label, unit=" tokens", unit_scale=True) as progress,
        ):
            for document, tokens in documents:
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

    def _tokenized(self, documents: Iterable[str]) -> Documents:
        batch, characters = [], 0
        for text in documents:
            if self._stopping.is_set():
                raise CancelledError
            batch.append(text)
            characters += len(text)
            if characters >= BATCH_CHARACTERS:
                yield from self._encoded(batch)
                batch, characters = [], 0
        yield from self._encoded(batch)

    def _encoded(self, texts: list[str]) -> Documents:
        return zip(map(document_hash, texts), self.tokenizer.encode_documents(texts), strict=True)


def _sure_to_be_needed(cached: list[CachedShard], enough: float, left: int) -> int:
    """Return how many of the shards that are left will be read whole, going by those so far."""
    if not cached:
        return left if enough == math.inf else 0
    return int(min(left, enough / (1.1 * max(1, *(len(shard.kept) for shard in cached)))))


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


def _map(path: Path, dtype: str) -> NDArray[np.integer]:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)
