"""The text that a run holds out, and where other text repeats it.

Texts are compared as UTF-8 without white space, so the script and the line breaks do not matter.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

# In bytes: about 14 English words, or 21 Chinese characters.
PASSAGE = 64
# A text that is shorter than a passage is sought whole. One below this length could be anyone's.
SHORTEST = 16
# A passage that one source's texts hold this many times is boilerplate, such as a licence.
BOILERPLATE = 3
SCANNED_AT_ONCE = 2**20
WHITE_SPACE = b" \t\n\r\v\f"
MULTIPLIER = 0x9E3779B97F4A7C15

Hashes = NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class HeldOut:
    """An index of passages, and of short texts."""

    passages: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))  # sorted
    short: frozenset[bytes] = frozenset()

    @classmethod
    def of(cls, texts: Iterable[bytes]) -> "HeldOut":
        """Index the held-out texts of one source."""
        distinct = set(map(_compact, texts))
        own = [_hashes(text, PASSAGE) for text in distinct if len(text) >= PASSAGE]
        passages, counts = np.unique(np.concatenate([cls().passages, *own]), return_counts=True)
        short = frozenset(text for text in distinct if SHORTEST <= len(text) < PASSAGE)
        return cls(passages[counts < BOILERPLATE], short)

    def __or__(self, other: "HeldOut") -> "HeldOut":
        if not (self and other):
            return self or other
        return HeldOut(np.union1d(self.passages, other.passages), self.short | other.short)

    def __bool__(self) -> bool:
        return bool(len(self.passages) or self.short)

    def touches(self, pieces: Sequence[bytes]) -> NDArray[np.bool_]:
        """Return which of a text's consecutive pieces, such as its words, overlap held-out text."""
        if not self:
            return np.zeros(len(pieces), bool)
        compact = list(map(_compact, pieces))
        lengths = np.fromiter(map(len, compact), np.int64, len(compact))
        ends = lengths.cumsum()
        firsts, lasts = self._spans(b"".join(compact))
        begun, ended = firsts.searchsorted(ends), lasts.searchsorted(ends - lengths, "right")
        return begun > ended

    def without(self, pieces: Sequence[str]) -> list[str]:
        """Return the pieces that overlap no held-out text."""
        touched = self.touches([piece.encode() for piece in pieces])
        return [piece for piece, is_held in zip(pieces, touched, strict=True) if not is_held]

    def _spans(self, text: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the starts and the ends of the matches, each sorted."""
        starts = _places(text, PASSAGE, self.passages)
        openings, lengths = self._short_openings
        short = {
            (at, at + length)
            for at in _places(text, SHORTEST, openings).tolist()
            for length in lengths[text[at : at + SHORTEST]]
            if text[at : at + length] in self.short
        }
        spans = np.array(list(short), np.int64).reshape(-1, 2)
        return np.sort(np.r_[starts, spans[:, 0]]), np.sort(np.r_[starts + PASSAGE, spans[:, 1]])

    @cached_property
    def _short_openings(self) -> tuple[Hashes, dict[bytes, set[int]]]:
        """The sorted hashes of how the short texts begin, and their lengths by that beginning."""
        lengths = defaultdict(set)
        for text in self.short:
            lengths[text[:SHORTEST]].add(len(text))
        return np.sort(_hashes(b"".join(lengths), SHORTEST)[::SHORTEST]), lengths


def _compact(text: bytes) -> bytes:
    return text.translate(None, WHITE_SPACE)


def _places(text: bytes, width: int, known: Hashes) -> NDArray[np.int64]:
    """Return where a window of `width` bytes has one of the sorted hashes `known`."""
    places = [np.empty(0, np.int64)]
    for first in range(0, len(text) if len(known) else 0, SCANNED_AT_ONCE):
        hashes = _hashes(text[first : first + SCANNED_AT_ONCE + width - 1], width)
        order = hashes.argsort()  # sorted look-ups stay in the processor's cache
        nearest = known.take(known.searchsorted(hashes[order]), mode="clip")
        places.append(first + order[nearest == hashes[order]])
    return np.concatenate(places)


def _hashes(text: bytes, width: int) -> Hashes:
    """Return a polynomial hash of each window of `width` bytes, which is a power of two."""
    hashes, done = np.frombuffer(text, np.uint8).astype(np.uint64), 1
    while done < width:
        hashes = hashes[:-done] * np.uint64(pow(MULTIPLIER, done, 2**64)) + hashes[done:]
        done *= 2
    return hashes
