"""What a word is, in any script."""

import regex

# These scripts put no spaces between words, so each of their characters counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
# These join particles, articles or prepositions to a word.
JOINING = r"\p{Hangul}\p{Arabic}\p{Hebrew}"

HAS_UNSPACED = regex.compile(f"[{UNSPACED}]")
WORD = regex.compile(rf"[{UNSPACED}][\p{{M}}\p{{P}}]*|[^\s{UNSPACED}]+")
LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}{JOINING}]]"
INSIDE_A_WORD = regex.compile(
    rf"(?<={LETTER}){LETTER}|\p{{M}}|(?<=\d)[.,]?\d|(?<=\d[.,])\d", regex.VERSION1
)


def spaced_words(text: str) -> list[str]:
    """Return the words, each after a space if white space came before it."""
    if text.isascii() or not HAS_UNSPACED.search(text):
        return [f" {word}" for word in text.split()]
    return [" " * (at == 0) + w for run in text.split() for at, w in enumerate(WORD.findall(run))]


def is_word_boundary(text: str, place: int) -> bool:
    """Return whether `place` cuts no word, no number, and no letter from its accent."""
    return not INSIDE_A_WORD.match(text, place)
