"""Documents packed end to end, and cut into sequences."""

import hashlib
import math
import random
import sys
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Generator
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.base.cache import cache_folder
from common.base.hashing import stable_hash
from common.base.terminal import quantity
from common.config.data import Corpus, Data
from common.data.byte_counts import ByteCounter
from common.data.held_out import PASSAGE, HeldOut
from common.data.rules import RULES, DataRules
from common.data.shards import Shard, find_files, local_shards
from common.data.source import Sample, Source
from common.data.split import is_near, split_by_tokens, split_the_end
from common.data.token_cache import CachedShard, Holdout, TokenCache, document_hash
from common.data.tokenizer import Tokenizer
from common.errors import UserError

# The index of held-out text takes 8 bytes per byte, so of more tokens only the samples are indexed.
MOST_INDEXED_TOKENS = 2**22
# The tokens on each side of a sequence in which a passage that reaches into it may begin or end.
MARGIN = 2 * PASSAGE
MOST_MISSES = 1000  # sequences in a row that are all held-out text
BYTES_PER_TOKEN = 2.8  # of a file, for estimates: FineWeb's card gives 277 GB for 100B tokens


class TokenStream:
    """Arrays of tokens seen as one, without copying them."""

    def __init__(self, parts: list[NDArray[np.integer]]) -> None:
        self.parts = parts
        self.starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def cut(self, begin: int, end: int) -> "TokenStream":
        indices = range(bisect_right(self.starts, begin) - 1, len(self.parts))
        spans = [(self.parts[i], self.starts[i]) for i in indices if self.starts[i] < end]
        return TokenStream([part[max(0, begin - at) : end - at] for part, at in spans])

    def sequences(self, context: int) -> int:
        return max(0, len(self) - 1) // context

    def tokens(self, begin: int, end: int) -> NDArray[np.int64]:
        return np.concatenate(self.cut(begin, end).parts).astype(np.int64)

    def sample(self, index: int, context: int) -> Sample:
        tokens = self.tokens(index * context, (index + 1) * context + 1)
        return Sample(tokens[:-1], tokens[1:])


def shuffled(index: int, size: int, key: str) -> int:
    """Return item `index` of the permutation of range(size) that `key` picks.

    A Feistel network, repeated until it lands in range. It needs no table, so memory and the
    time to resume do not grow with the corpus.
    """
    bits = max(1, math.ceil((size - 1).bit_length() / 2))
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(6):
            noise = stable_hash(f"{key}/{turn}/{right}")
            left, right = right, left ^ (noise % (1 << bits))
        index = (left << bits) | right
        if index < size:
            return index


def window_of(index: int) -> range:
    """Return the sequences that are shuffled together with this one, whatever comes after them.

    A window is at most a quarter of what precedes it, so a run reads little more than it needs.
    """
    size = min(2**15, 2 ** max(4, index.bit_length() - 3))
    return range(index // size * size, (index // size + 1) * size)


class PackedText(Source):
    """A corpus with an end token after each document, in a new order of sequences each epoch."""

    # Whether to read only as much of the corpus as the run trains on.
    reads_on_demand = False
    workers = 1
    _kept_out = HeldOut()

    def __init__(self, keys: Corpus, rules: DataRules = RULES) -> None:
        super().__init__(keys.context, keys.validation_samples)
        self.rules, self.column, self.validation_share = rules, keys.column, keys.validation_share
        self.cache_dir = cache_folder(keys.cache_dir)
        # Corpora that agree in these share their cached tokens.
        idle = {*Data.model_fields, "reset_documents"} - {"target"}
        self.location = keys.model_dump(exclude=idle)
        self.validation_files: list[Path] = []
        if keys.validation_path is not None:
            self.validation_files = find_files(
                "data.validation_path", keys.validation_path, self.column, rules, held_out=True
            )

    @property
    def is_growing(self) -> bool:
        """Whether a longer run reads more data, with the same first samples and validation set."""
        return self.reads_on_demand and self.rules.shuffles_in_windows

    @abstractmethod
    def shards(self) -> list[Shard]:
        """Return the corpus, in order."""

    def identity(self) -> list[object]:
        """Return JSON that changes whenever `training_texts` may have."""
        held = [shard.identity for shard in self._validation_shards()] or self.validation_share
        return [[shard.identity for shard in self.shards()], held]

    def training_texts(self) -> Generator[str, None, None]:
        """Yield the documents that are not held out by their hash, before any is tokenized."""
        given = (text for shard in self._validation_shards() for text in shard.documents())
        listed = frozenset(map(document_hash, given))
        holdout = Holdout(listed=listed) if listed else Holdout(self.validation_share)
        for shard in self.shards():
            yield from (text for text in shard.documents() if document_hash(text) not in holdout)

    def tokens_needed(self, train_samples: int) -> int:
        """Return the training tokens at which a corpus that is read on demand stops."""
        for_validation = math.ceil(self.validation_samples / self.validation_share)
        needed = window_of(train_samples - 1).stop if self.is_growing else train_samples
        return max(needed, 0 if self.validation_files else for_validation) * self.context + 1

    def cache_bytes(self, train_samples: int, vocab_size: int) -> int:
        """Estimate the size of a run's tokens, without reading or downloading any."""
        if self.reads_on_demand:
            tokens = self.tokens_needed(train_samples) / (1 - self.validation_share)
        else:
            has_subwords = vocab_size > 257  # the bytes and the end token
            tokens = sum(shard.size for shard in self.shards())
            tokens /= BYTES_PER_TOKEN if has_subwords else 1
        return round(tokens * (2 if vocab_size <= 2**16 else 4))

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        shards, enough = self.shards(), float("inf")
        given = self._given_validation(tokenizer)
        holdout = Holdout(listed=frozenset(h for shard in given for h in shard.hashes()))
        holdout = holdout if given else Holdout(self.validation_share)
        if self.reads_on_demand:
            enough = self.tokens_needed(train_samples)
        cached = TokenCache(self.cache_dir, tokenizer, holdout).load(shards, enough, self.workers)

        self.train = TokenStream([shard.kept for shard in cached])
        held = TokenStream([shard.held for shard in cached])
        self.validation = TokenStream([shard.kept for shard in given]) if given else held
        too_few = not (self.train.sequences(self.context) and held.sequences(self.context))
        too_many = len(held) > (0.1 + 2 * holdout.share) * (len(held) + len(self.train))
        digests = [shard.digest for shard in cached + given]
        if not given and (too_few or too_many):
            self._hold_out_the_end(TokenStream(self.train.parts + held.parts))
            if self.rules.filters_held_out:
                digests += self._keep_copies_together(cached, holdout, tokenizer.end_id)
        elif not given and self.rules.corrects_share and not self.is_growing:
            digests += self._correct_the_share(cached, holdout, tokenizer.end_id)
        self._require_a_sequence(
            self.train,
            "The corpus, without what is also in data.validation_path," if held else "The corpus",
        )
        self.validation_samples = min(
            self.validation_samples, self.validation.sequences(self.context)
        )
        self._tokenizer, self._bytes_of = tokenizer, ByteCounter(tokenizer).bytes_of
        self._kept_out = self.held_out() if self.rules.filters_held_out else HeldOut()
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def held_out(self) -> HeldOut:
        # The held-out text of a growing corpus depends on the run's length, but its samples do not.
        is_steady = self.validation_files or not self.is_growing
        if is_steady and len(self.validation) <= MOST_INDEXED_TOKENS:
            runs = [self.validation.tokens(0, len(self.validation))]
        else:
            samples = map(self.validation_sample, range(self.validation_samples))
            runs = [np.r_[sample.input_ids, sample.targets[-1]] for sample in samples]
        end = self._tokenizer.end_id
        documents = (part for run in runs for part in np.split(run, np.flatnonzero(run == end)))
        return HeldOut.of(b"".join(map(self._bytes_of, part.tolist())) for part in documents)

    def keep_out(self, held: HeldOut) -> None:
        self._kept_out |= held

    def print_plan(self, train_samples: int) -> None:
        epochs = train_samples / self.train.sequences(self.context)
        print(
            f"Data: {len(self.train):,} tokens to train on ({epochs:.2f} epochs), "
            f"{len(self.validation):,} held out",
            file=sys.stderr,
        )

    def prepare_ahead(self, tokenizer: Tokenizer, train_samples: int, workers: int) -> str:
        self.workers = workers
        return self.prepare(tokenizer, train_samples)

    def train_sample(self, seed: int, index: int) -> Sample:
        size = self.train.sequences(self.context)
        epoch, index = divmod(index, size)
        window = window_of(index) if self.is_growing and not epoch else range(size)
        first, end = window.start, min(size, window.stop)
        key = f"{seed}/{epoch}/{first}" if first else f"{seed}/{epoch}"
        place = first + shuffled(index - first, end - first, key)
        if not self._kept_out:
            return self.train.sample(place, self.context)
        # Filtering here, and not in the cache, lets runs share tokens whatever they hold out.
        tokens, misses = self._without_held_out(place), 0
        others = random.Random(f"{key}/{index}")
        while len(tokens) <= self.context:
            more = self._without_held_out(others.randrange(end))
            tokens, misses = np.r_[tokens, more], 0 if len(more) else misses + 1
            if misses == MOST_MISSES:
                raise UserError(
                    "Nearly all of the corpus is also in the text that the run validates on.",
                    "Give other text to train on, or validate on less of it.",
                )
        return Sample(tokens[: self.context], tokens[1 : self.context + 1])

    def _without_held_out(self, sequence: int) -> NDArray[np.int64]:
        before = min(MARGIN, begin := sequence * self.context)
        tokens = self.train.tokens(begin - before, begin + self.context + 1 + MARGIN)
        is_held = self._kept_out.touches(list(map(self._bytes_of, tokens.tolist())))
        own = slice(before, before + self.context + 1)
        return tokens[own][~is_held[own]]

    def validation_sample(self, index: int) -> Sample:
        """Spread the samples evenly, so that a few of them still cover many documents."""
        spread = index * self.validation.sequences(self.context) // self.validation_samples
        is_held_out = self.is_growing and not self.validation_files
        return self.validation.sample(index if is_held_out else spread, self.context)

    def target_count(self, seed: int, index: int) -> int:
        return self.context

    def _validation_shards(self) -> list[Shard]:
        return local_shards(self.validation_files, self.column, rules=self.rules)

    def _given_validation(self, tokenizer: Tokenizer) -> list[CachedShard]:
        if not self.validation_files:
            return []
        shards = self._validation_shards()
        cached = TokenCache(self.cache_dir, tokenizer, Holdout()).load(shards, workers=self.workers)
        self._require_a_sequence(TokenStream([s.kept for s in cached]), "data.validation_path")
        return cached

    def _correct_the_share(
        self, cached: list[CachedShard], holdout: Holdout, end_id: int
    ) -> list[str]:
        """Split again if hashing missed the held-out fraction. Return the fingerprint's suffix."""
        total = len(self.train) + len(self.validation)
        wanted = max(self.context + 1, int(holdout.share * total))
        if is_near(len(self.validation), wanted):
            return []
        sides = split_by_tokens(cached, holdout, wanted, self.context, end_id)
        train, validation = map(TokenStream, sides)
        if not (train.sequences(self.context) and validation.sequences(self.context)):
            return []
        self.train, self.validation = train, validation
        return [f"split by tokens, {holdout.share} at {self.context}"]

    def _hold_out_the_end(self, tokens: TokenStream) -> None:
        """Hold out the last tokens, for a corpus with too few documents to split by document."""
        self._require_a_sequence(tokens, "The corpus")
        if len(tokens) < 2 * (self.context + 1):
            raise UserError(
                f"The corpus has {len(tokens):,} tokens. One sequence to train on and one to "
                f"validate on take {2 * (self.context + 1):,}.",
                "Add text, lower data.context, or give data.validation_path.",
            )
        cut = len(tokens) - max(self.context + 1, int(self.validation_share * len(tokens)))
        self.train, self.validation = tokens.cut(0, cut), tokens.cut(cut, len(tokens))

    def _keep_copies_together(
        self, cached: list[CachedShard], holdout: Holdout, end_id: int
    ) -> list[str]:
        """Split the end again if documents repeat. Return the fingerprint's suffix."""
        hashes = [document for shard in cached for document in shard.hashes()]
        if len(set(hashes)) == len(hashes):
            return []
        sides = split_the_end(cached, holdout, self.context, end_id)
        self.train, self.validation = map(TokenStream, sides)
        if not self.train.sequences(self.context):
            raise UserError(
                "The corpus repeats its documents, and has too little different text to both "
                "train and validate on.",
                "Add text, lower data.context, or give data.validation_path.",
            )
        return ["copies cut alike"]

    def _require_a_sequence(self, tokens: TokenStream, what: str) -> None:
        if len(tokens) == 0:
            raise UserError(f"{what} is empty.", "Give files that hold text.")
        if not tokens.sequences(self.context):
            raise UserError(
                f"{what} has {quantity(len(tokens), 'token')}, and one sequence takes "
                f"{self.context + 1:,}.",
                "Add text, or lower data.context.",
            )
