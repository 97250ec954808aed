"""Exact match and F1 over words.

The default rules are MLQA's (Lewis et al., arXiv 1910.07475), which extend SQuAD's (Rajpurkar et
al., arXiv 1606.05250) to other scripts. On ASCII text the two agree, unless an answer is only an
article.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

import regex

from common.tasks.scripts import WORD

ARTICLE = re.compile(r"\b(a|an|the)\b")
ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
ASCII_TO_SPACES = str.maketrans(dict.fromkeys(string.punctuation, " "))
PUNCTUATION = regex.compile(r"\p{P}")


def words_of(text: str) -> list[str]:
    """Return the words in lower case, without any script's punctuation and English articles."""
    plain = unicodedata.normalize("NFC", text).lower().translate(ASCII_PUNCTUATION)
    words = WORD.findall(PUNCTUATION.sub("", plain))
    # An answer such as "A" would otherwise equal an empty prediction.
    return ARTICLE.sub(" ", " ".join(words)).split() or words


def split_words(text: str) -> list[str]:
    """Like `words_of`, but punctuation ends a word: `Paris-based` has the word `paris`."""
    return words_of(PUNCTUATION.sub(" ", text.translate(ASCII_TO_SPACES)))


def squads_words(text: str) -> list[str]:
    """Return the words as SQuAD and LongBench do, which know only spaces and ASCII punctuation."""
    return ARTICLE.sub(" ", text.lower().translate(ASCII_PUNCTUATION)).split()


def best_f1(
    answers: Iterable[str], prediction: str, words: Callable[[str], list[str]] = words_of
) -> dict[str, float]:
    said, scores = Counter(words(prediction)), []
    for wanted in (Counter(words(answer)) for answer in answers):
        shared = (said & wanted).total()
        scores.append(2 * shared / (said.total() + wanted.total()) if shared else 0.0)
    return {"f1": max(scores)}


def exact_match(answers: Iterable[str], prediction: str) -> dict[str, float]:
    return {"exact_match": float(words_of(prediction) in map(words_of, answers))}
