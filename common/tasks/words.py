"""Word lists, from the wonderwords package, in an order that is the same everywhere."""

from functools import cache
from importlib import resources

from common.base.hashing import stable_hash

FILLER_WORDS = 64
MOST_CODED_WORDS = 64


@cache
def word_list(kind: str) -> tuple[str, ...]:
    """Return the `noun`, `adjective` or `profanity` list."""
    text = (resources.files("wonderwords.assets") / f"{kind}list.txt").read_text("utf-8")
    return tuple(sorted({line.strip() for line in text.splitlines()} - {""}))


@cache
def _plain_nouns() -> tuple[str, ...]:
    """Nouns of five or six letters, none of which is part of another."""
    nouns = set(word_list("noun")) - set(word_list("profanity"))
    plain = {w for w in nouns if 5 <= len(w) <= 6 and w.isascii() and w.isalpha() and w.islower()}
    return tuple(sorted((w for w in plain if not {w[1:], w[:-1]} & plain), key=stable_hash))


def filler_words() -> tuple[str, ...]:
    return _plain_nouns()[:FILLER_WORDS]


def coded_words(count: int) -> tuple[str, ...]:
    return _plain_nouns()[FILLER_WORDS:][:count]


def key_words() -> tuple[str, ...]:
    return _plain_nouns()[FILLER_WORDS + MOST_CODED_WORDS :]
