"""Declining a question, by the rules of SQuAD v2 (Rajpurkar et al., arXiv 1806.03822).

A question with no answer scores 1 if it is declined, and any other question then scores 0. SQuAD's
own sign for that is an empty prediction. A model that generates its answer says `UNKNOWN`.
"""

from collections.abc import Sequence

from common.tasks.overlap import best_f1, exact_match, words_of

UNKNOWN = "unknown"


def declines(line: str) -> bool:
    return words_of(line) in ([], [UNKNOWN])


def score_or_decline(answers: Sequence[str], line: str) -> dict[str, float]:
    """A question whose answer is the word `UNKNOWN` itself is answered by it, and not declined."""
    if answers and not is_wrongly_declined(answers, line):
        return exact_match(answers, line) | best_f1(answers, line)
    return dict.fromkeys(("exact_match", "f1"), float(not answers and declines(line)))


def is_wrongly_declined(answers: Sequence[str], line: str) -> bool:
    return bool(answers) and declines(line) and not exact_match(answers, line)["exact_match"]


def rewards_declining(answers: Sequence[str]) -> bool:
    """Whether plain F1 would give a wrongly declined question a part of its score."""
    overlaps = any(UNKNOWN in answer.lower() and UNKNOWN in words_of(answer) for answer in answers)
    return overlaps and is_wrongly_declined(answers, UNKNOWN)
