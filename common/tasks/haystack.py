"""The text that needles are hidden in."""

import random
import re
import sys
from functools import cache, cached_property

from common.data.hub import load_split
from common.data.shards import DATA_VERSION, documents_in, find_files
from common.errors import UserError
from common.hashing import digest
from common.tasks.wording import NOISE
from common.tasks.words import filler_words

ESSAYS = "baber/paul_graham_essays"
MOST_WORDS = 2_000_000
HAYSTACKS = ("essays", "noise", "words", "manual")  # any other name is a path
WITHOUT_SENTENCES = ("noise", "words")


class Haystack:
    """`essays` (RULER's, from the Hub), `noise`, `words`, `manual`, or a path to prose.

    `words` are random nouns, and `manual` is the prose of the running Python's own help.
    Training draws from the first four fifths of a prose text, and evaluation from the rest.
    """

    def __init__(self, name: str) -> None:
        self.name, self.version = name, DATA_VERSION
        self.separator = "\n" if name == "noise" else " "
        is_path = name not in HAYSTACKS
        self.files = find_files("data.haystack", name) if is_path else []

    def use_version(self, version: int) -> None:
        """Before any draw: see `Source.use_version`."""
        if self.files and version != self.version:
            self.files = find_files("data.haystack", self.name, version=version)
        self.version = version

    def draw(self, generator: random.Random, held_out: bool, count: int) -> list[str]:
        """Return `count` units: words, or lines of noise. Prose repeats where it is too short."""
        if self.name == "noise":
            return [NOISE] * count
        if self.name == "words":
            return generator.choices(filler_words(), k=count)
        cut = len(self.prose) * 4 // 5
        begin, size = (cut, len(self.prose) - cut) if held_out else (0, cut)
        first = generator.randrange(size)
        return [self.prose[begin + (first + index) % size] for index in range(count)]

    def digest(self) -> str | None:
        return None if self.name in WITHOUT_SENTENCES else digest(self.prose)

    @cached_property
    def prose(self) -> list[str]:
        fix = "A haystack's prose is read from the column `text`: rename the one that holds it."
        texts = documents_in(self.files, "text", self.version, fix)
        words: list[str] = []
        for text in texts if self.files else _manual() if self.name == "manual" else _essays():
            words += text.split()
            if len(words) >= MOST_WORDS:
                _say_enough(self.name, len(words))
                break
        if len(words) < 100:
            raise UserError(f"data.haystack={self.name} has under 100 words.", "Give more prose.")
        return words


@cache  # a command may read one haystack several times
def _say_enough(name: str, words: int) -> None:
    print(
        f"data.haystack={name}: {words:,} words are enough, so no more are read.", file=sys.stderr
    )


def _manual() -> list[str]:
    """Return the sentences that hold no code."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;’-]{20,}\.(?= )", text)))


def _essays() -> list[str]:
    other_way = "Or give other prose with data.haystack=<file or folder>."
    return [row["text"] for row in load_split(ESSAYS, None, "train", other_way)]
