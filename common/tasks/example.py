"""An example, and how an answer to it is scored."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from common.config.values import Values
from common.errors import UserError


class TooShortError(UserError):
    def __init__(self, task: str, length: int, shortest: int) -> None:
        super().__init__(
            f"A length of {length} is too short for {task}.",
            f"The shortest that fits this example is {shortest}.",
        )
        self.shortest = shortest


@dataclass(frozen=True)
class Question:
    text: str
    prefix: str  # the start of the answer, which the model continues
    answers: tuple[str, ...]  # empty if the context does not answer it
    # The text to train on, with any space before it. None: all the answers, one after another.
    target: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Example:
    """A context and questions about it, as text. `Prompts` turns them into tokens."""

    context: str
    questions: tuple[Question, ...]  # evaluation asks the first; training may ask more
    candidate: str = r"\w+"  # a regular expression for anything that could be an answer
    # A run's data fingerprint hashes the repr, so the fields below are left out of it.
    depth: float | None = field(default=None, repr=False)  # of the one needle asked for, in 0..1
    needle_words: int = field(default=0, repr=False)
    instruction: str = field(default="", repr=False)  # what the context begins with
    stale: str | None = field(default=None, repr=False)  # a value that the answer corrected
    _: KW_ONLY
    separator: str = field(default="\n", repr=False)  # between context and question, in a prompt
    chat: bool = field(default=True, repr=False)  # False: a completion, never in a chat template
    query: str | None = field(default=None, repr=False)  # the question without its instructions
    shown: str | None = field(default=None, repr=False)  # the question in results, if not `asked`
    cut: bool | None = field(default=None, repr=False)  # whether the task shortened the context
    echoed: str | None = field(default=None, repr=False)  # what `body` is, if not the context
    is_shared: bool = field(default=False, repr=False)  # whether its neighbours have its context
    source: str | None = field(default=None, repr=False)  # the paragraph that the question is about
    # The context's texts, if a memory is to get them one after another.
    texts: tuple[str, ...] = field(default=(), repr=False)
    # The whole prompt, where a benchmark's protocol defines it in tokens.
    tokens: tuple[int, ...] | None = field(default=None, repr=False)

    @property
    def question(self) -> Question:
        return self.questions[0]

    @property
    def asked(self) -> str:
        """The question as a retriever gets it, and by default as the results show it."""
        return self.question.text if self.query is None else self.query

    @property
    def body(self) -> str:
        """The text that the `echo` control copies."""
        return self.context.removeprefix(self.instruction) if self.echoed is None else self.echoed

    def facts(self) -> Values:
        """Return what is saved beside a prediction."""
        facts = {
            "question": self.shown or self.asked or None,
            "answers": list(self.question.answers),
            "depth": self.depth,
            "cut": self.cut,
        }
        return {key: value for key, value in facts.items() if value is not None}

    def score(self, prediction: str) -> dict[str, float]:
        """Return RULER's `match`, and `strict`, which listing or echoing cannot win.

        `match` is the fraction of the answers found anywhere, ignoring case. `strict` is 1 if the
        first distinct candidates are exactly the answers, and the output up to them is not a
        passage of the context that is longer than a needle. `stale` is 1 if the first candidate is
        the value that was corrected.
        """
        text, answers = prediction.lower(), {answer.lower() for answer in self.question.answers}
        ends: dict[str, int] = {}
        for candidate in re.finditer(self.candidate, text):
            if len(ends) < len(answers):
                ends.setdefault(candidate[0], candidate.end())
        head = text[: max(ends.values(), default=0)].strip()
        is_long = len(head.split()) > max(len(answers), self.needle_words)
        is_echo = is_long and head in self.context.lower()
        found = sum(answer in text for answer in answers)
        return {
            "match": found / len(answers),
            "strict": float(set(ends) == answers and not is_echo),
        } | ({"stale": float(self.stale in ends)} if self.stale else {})


def largest_that_fits(tokens: Callable[[int], int], least: int, length: int, task: str) -> int:
    """Return the largest n >= `least` with tokens(n) <= `length`, for tokens that grow with n.

    It interpolates, since each try tokenizes a whole prompt.
    """
    low, low_tokens = least, tokens(least)
    if low_tokens > length:
        raise TooShortError(task, length, low_tokens)
    high, per_unit = least + 4 * length, 1.0
    while high - low > 1:
        guess = min(high - 1, low + max(1, int((length - low_tokens) / per_unit)))
        count = tokens(guess)
        per_unit = max(0.25, (count - low_tokens) / (guess - low))
        if count <= length:
            low, low_tokens = guess, count
        else:
            high = guess
    return low


def distinct_draws(
    count: int, draw: Callable[[], str], what: str, absent_from: str = ""
) -> list[str]:
    found: dict[str, None] = {}
    for _ in range(1000 + 10 * count):
        if (item := draw()) not in absent_from:
            found[item] = None
        if len(found) == count:
            return list(found)
    besides = " that are not in the haystack" if absent_from else ""
    raise UserError(f"There are too few {what}{besides} to draw {count}.", f"Widen data.{what}.")
