"""The text that needles are hidden in."""

import random
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain

from common.base.hashing import digest, stable_hash
from common.data.held_out import HeldOut
from common.data.hub import load_split
from common.data.rules import RULES, DataRules
from common.data.shards import documents_in, find_files
from common.errors import UserError
from common.tasks.sampling import first_documents, spread_sample
from common.tasks.wording import NOISE
from common.tasks.words import filler_words

ESSAYS = "baber/paul_graham_essays"
OTHER_PROSE = "Or give other prose with data.haystack=<file or folder>."
MOST_WORDS = 2**24
FIRST_WORDS = 2_000_000  # without `DataRules.samples_whole_text`
HAYSTACKS = ("essays", "noise", "words", "manual")  # any other name is a path
WITHOUT_SENTENCES = ("noise", "words")


class Haystack:
    """`essays` (RULER's, from the Hub), `noise`, `words`, `manual`, or a path to prose.

    `words` are random nouns, and `manual` is the prose of the running Python's own help.
    Training draws from the first four fifths of a prose text, and evaluation from the rest.
    """

    def __init__(self, name: str, rules: DataRules = RULES) -> None:
        self.name, self.rules = name, rules
        self.separator = "\n" if name == "noise" else " "
        self.files = [] if name in HAYSTACKS else find_files("data.haystack", name, rules=rules)

    def draw(self, generator: random.Random, held_out: bool, count: int) -> list[str]:
        """Return `count` units: words, or lines of noise. Prose repeats where it is too short."""
        if self.name == "noise":
            return [NOISE] * count
        if self.name == "words":
            return generator.choices(filler_words(), k=count)
        words = self._held_out if held_out else self._training
        first = generator.randrange(len(words))
        return [words[(first + index) % len(words)] for index in range(count)]

    def digest(self) -> str | None:
        return None if self.name in WITHOUT_SENTENCES else self._digest

    def held_out_texts(self) -> list[str]:
        return [] if self.name in WITHOUT_SENTENCES else [" ".join(self._held_out)]

    def keep_out(self, held: HeldOut) -> None:
        if self.name not in WITHOUT_SENTENCES:
            self._training = self._without(held, self._training)

    @cached_property
    def prose(self) -> list[str]:
        fix = "A haystack's prose is read from the column `text`: rename the one that holds it."
        in_files = documents_in(self.files, "text", self.rules, fix)
        texts = in_files if self.files else _manual() if self.name == "manual" else _essays()
        if self.rules.samples_whole_text:
            each = chain.from_iterable(map(str.split, _distinct(texts)))
            words = spread_sample(map(sys.intern, each), MOST_WORDS, "words")
        else:
            words = first_documents(map(str.split, texts), FIRST_WORDS)
        if len(words) < 100:
            raise UserError(
                f"data.haystack={self.name} has under 100 words.",
                "Give more prose. Copies of a document count once.",
            )
        return words

    @cached_property
    def _training(self) -> list[str]:
        words = self.prose[: len(self.prose) * 4 // 5]
        if not self.rules.filters_held_out:
            return words
        return self._without(HeldOut.of(map(str.encode, self.held_out_texts())), words)

    def _without(self, held: HeldOut, words: list[str]) -> list[str]:
        if not (words := held.without(words)):
            raise UserError(
                f"All of data.haystack={self.name} repeats text that the run holds out, such as "
                "its own last fifth.",
                "Give other prose, which does not repeat itself.",
            )
        return words

    @cached_property
    def _held_out(self) -> list[str]:
        return self.prose[len(self.prose) * 4 // 5 :]

    @cached_property
    def _digest(self) -> str:
        return digest(self.prose)


def _distinct(texts: Iterable[str]) -> Iterator[str]:
    """A copy of a document could be on the other side of the split."""
    seen = set()
    for text in texts:
        if (hashed := stable_hash(text)) not in seen:
            seen.add(hashed)
            yield text


def _manual() -> list[str]:
    """Return the sentences that hold no code."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;’-]{20,}\.(?= )", text)))


def _essays() -> list[str]:
    return [row["text"] for row in load_split(ESSAYS, None, "train", OTHER_PROSE)]
