"""RULER's needle and frequent-word tasks (Hsieh et al., arXiv 2404.06654), from a seed.

    niah_single_2     ... apple 1234 ...                  find apple -> 1234
    niah_single_1     the same, in lines of noise; niah_single_3 has a UUID for its value
    niah_multikey_1   ... pear 1702 ... apple 1234 ...    find apple -> 1234    (four needles)
    niah_multiquery   ... pear 1702 ... apple 1234 ...    find apple, pear, ... -> 1234 1702 ...
    niah_multivalue   ... apple 1702 ... apple 1234 ...   find apple -> 1234 1702 ...
    fwe               ... fig ... kiwi fig ... plum fig   top words  -> the three most frequent

These are ours, and probe what a memory holds:

    facts_N           ... pear 1702 ... apple 1234 ...    find apple -> 1234    (N needles)
    oldest_of_N       apple 1234 ... pear 1702 ...        find apple -> 1234    (it comes first)
    corrected         ... apple 1702 ... apple 1234 ...   find apple -> 1234    (the later counts)

The defaults are RULER's. Unlike RULER, keys and values are distinct, no answer occurs in the
haystack, and training and evaluation share neither keys nor prose.
"""

import random
import re
import uuid
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from typing import NamedTuple

from common.base.hashing import stable_hash
from common.config.data import RulerSettings
from common.config.values import Values
from common.data.rules import RULES, DataRules
from common.errors import require_number
from common.tasks.example import Example, Question, distinct_draws, largest_that_fits
from common.tasks.frequent_words import (
    LEAST_UNTIED,
    SHORTEST_FOR_VOCABULARY,
    frequent_words,
    is_tied,
)
from common.tasks.haystack import WITHOUT_SENTENCES, Haystack
from common.tasks.wording import Wording, needle_wording
from common.tasks.words import MOST_CODED_WORDS, key_words, word_list


class Needles(NamedTuple):
    keys: int = 1
    values_per_key: int = 1
    keys_asked: int = 1
    uuids: bool = False
    in_noise: bool = False
    any_other_keys: bool = False  # there may be too few held-out keys for all the needles
    asked_is_first: bool = False
    last_counts: bool = False


NEEDLES = {
    "niah_single_1": Needles(in_noise=True),
    "niah_single_2": Needles(),
    "niah_single_3": Needles(uuids=True),
    "niah_multikey_1": Needles(keys=4),
    "niah_multiquery": Needles(keys=4, keys_asked=4),
    "niah_multivalue": Needles(values_per_key=4),
}
PROBES = {
    **{f"facts_{2**n}": Needles(2**n, any_other_keys=True) for n in range(9)},
    **{f"oldest_of_{n}": Needles(n, any_other_keys=True, asked_is_first=True) for n in (1, 4, 16)},
    "corrected": Needles(values_per_key=2, last_counts=True),
}
KINDS = NEEDLES | PROBES
ALL_TASKS = (*NEEDLES, "fwe", *PROBES)
DEPTHS = [round(100 * index / 39) / 100 for index in range(40)]
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


class RulerGenerator:
    """Draws the examples of any of these tasks.

    Args:
        decoys: the fraction of a training haystack's words that are replaced by parts of values.
    """

    def __init__(
        self, settings: RulerSettings, rules: DataRules = RULES, decoys: float = 0.0
    ) -> None:
        smallest, largest = settings.values
        require_number("data.values", largest, whole=True, at_least=smallest + 9)
        limits = {
            "keys": len(key_words()),
            "fwe_pool": MOST_CODED_WORDS,
            "fwe_vocabulary": settings.fwe_pool,
        }
        for key, most in limits.items():
            if (value := getattr(settings, key)) is not None:
                require_number(f"data.{key}", value, whole=True, at_most=most)
        self.settings, self.decoys = settings, decoys
        self._haystack = Haystack(settings.haystack, rules)

    def describe(self, task: str) -> Values:
        """Return what a task's results depend on, besides the seed."""
        prose = self._haystack_of(KINDS[task]).digest() if task in KINDS else None
        return {"not_ruler": self.settings.changes()} | ({"data": prose} if prose else {})

    def haystacks(self, task: str) -> list[Haystack]:
        """Return the task's haystack. FWE has none."""
        return [self._haystack_of(KINDS[task])] if task in KINDS else []

    def max_new_tokens(self, task: str) -> int:
        return self.settings.max_new_tokens or (50 if task == "fwe" else 128)

    def example(
        self, task: str, length: int, seed: str, held_out: bool, count: Callable[[Example], int]
    ) -> Example:
        """Return the largest example whose prompt (by `count`) and answer fit in `length`."""
        build, least = self._draw(task, length, seed, held_out)
        answer = self.max_new_tokens(task)
        size = largest_that_fits(lambda n: count(build(n)) + answer, least, length, task)
        while task == "fwe" and is_tied(size):
            size -= 1
        return build(size)

    def needs(
        self, task: str, length: int, seeds: Iterable[str], count: Callable[[Example], int]
    ) -> int:
        """Return the tokens of the first held-out example that `length` is too short for, or 0."""
        if task == "fwe" and length < SHORTEST_FOR_VOCABULARY and not self.settings.fwe_vocabulary:
            return SHORTEST_FOR_VOCABULARY
        for seed in seeds:
            build, least = self._draw(task, length, seed, True)
            if (tokens := count(build(least)) + self.max_new_tokens(task)) > length:
                return tokens
            if 3 * tokens < length:  # the examples differ only in their words
                break
        return 0

    def _draw(
        self, task: str, length: int, seed: str, held_out: bool
    ) -> tuple[Callable[[int], Example], int]:
        """Return what builds the example at any size, and its least size."""
        generator = random.Random(f"{task}/{length}/{held_out}/{seed}")
        if task == "fwe":
            return frequent_words(generator, self.settings, length), LEAST_UNTIED
        return self._needles(generator, KINDS[task], length, held_out), 0

    def _haystack_of(self, kind: Needles) -> Haystack:
        return Haystack("noise") if kind.in_noise else self._haystack

    def _needles(
        self, generator: random.Random, kind: Needles, length: int, held_out: bool
    ) -> Callable[[int], Example]:
        count = kind.keys * kind.values_per_key
        asked = 1 if kind.last_counts else kind.keys_asked * kind.values_per_key
        wording = needle_wording(self.settings.wording, asked > 1, kind.uuids)
        haystack = self._haystack_of(kind)
        units = haystack.draw(generator, held_out, length)
        if self.decoys and not held_out:
            units = [self._or_decoy(unit, generator, kind) for unit in units]
        keys = self._keys(generator, kind, held_out) * kind.values_per_key
        values = distinct_draws(
            count, lambda: self._value(generator, kind), "values", " ".join(units)
        )
        at_random = self.settings.any_offset or haystack.name in WITHOUT_SENTENCES
        if at_random or count >= len(DEPTHS):
            depths = [generator.random() for _ in keys]
        else:
            depths = generator.sample(DEPTHS[1:] if kind.asked_is_first else DEPTHS, count)
        if kind.asked_is_first:
            depths[0] = 0.0
        if kind.last_counts:
            depths.sort(reverse=True)
        needles = [wording.needle.format(key=k, value=v) for k, v in zip(keys, values, strict=True)]
        questions = tuple(
            _question(wording, keys[i : i + kind.keys_asked], values[i : i + asked])
            for i in range(0, 1 if kind.last_counts else count, asked)
        )
        candidate, asked_depth = UUID if kind.uuids else r"\d+", depths[0] if asked == 1 else None
        stale = values[1] if kind.last_counts else None

        def build(size: int) -> Example:
            parts = units[:size]
            places = range(len(parts) + 1) if at_random else _sentence_ends(parts)
            for depth, needle in sorted(zip(depths, needles, strict=True), reverse=True):
                parts.insert(places[min(int(depth * len(places)), len(places) - 1)], needle)
            lead, words = wording.needle_instruction, len(needles[0].split())
            context = lead + haystack.separator.join(parts)
            return Example(
                context,
                questions,
                candidate,
                depth=asked_depth,
                needle_words=words,
                instruction=lead,
                stale=stale,
            )

        return build

    def _value(self, generator: random.Random, kind: Needles) -> str:
        if kind.uuids:
            return str(uuid.UUID(int=generator.getrandbits(128), version=4))
        return str(generator.randint(*self.settings.values))

    def _or_decoy(self, word: str, generator: random.Random, kind: Needles) -> str:
        """Real prose has too few numbers to teach a memory that they are not all needles."""
        if generator.random() >= self.decoys:
            return word
        value = self._value(generator, kind)
        decoy = value[: generator.randint(1, len(value))]
        # It keeps the word's punctuation, and sometimes the word.
        return f"{word} {decoy}" if generator.random() < 0.5 else re.sub(r"\w+", decoy, word)

    def _keys(self, generator: random.Random, kind: Needles, held_out: bool) -> list[str]:
        others = None if held_out and kind.any_other_keys else held_out
        sides = chain([held_out], repeat(others))
        return distinct_draws(kind.keys, lambda: self._key(generator, next(sides)), "keys")

    def _key(self, generator: random.Random, held_out: bool | None) -> str:
        """A fifth of the keys, by their hash, belong to evaluation. None takes any."""
        while True:
            if self.settings.keys is None:
                key = "-".join(generator.choice(word_list(k)) for k in ("adjective", "noun"))
            else:
                key = key_words()[generator.randrange(self.settings.keys)]
            if held_out in (None, stable_hash(key) % 5 == 0):
                return key


def comparability_note(rows: Iterable[Values]) -> str:
    """Return a sentence on the changed settings that affect these results, if there are any."""
    changes = dict.fromkeys(
        f"{key}={value}"
        for row in rows
        for key, value in row["settings"].get("not_ruler", {}).items()
        if _affects(key, row["task"], row["settings"]["not_ruler"].get("haystack"))
    )
    note = "These scores are not comparable with published RULER scores, as these settings differ"
    return f"{note}: {', '.join(changes)}." if changes else ""


def _affects(key: str, task: str, haystack: str | None) -> bool:
    if (kind := KINDS.get(task)) is None:
        return task != "fwe" or key not in ("haystack", "any_offset", "keys", "values")
    unread = {
        "haystack": kind.in_noise,
        "any_offset": kind.in_noise or haystack in WITHOUT_SENTENCES,
        "values": kind.uuids,
    }
    return not unread.get(key, key.startswith("fwe_"))


def _question(wording: Wording, keys: list[str], values: list[str]) -> Question:
    query = f"{', '.join(keys[:-1])}, and {keys[-1]}" if len(keys) > 1 else keys[0]
    text, prefix = (t.format(key=query) for t in (wording.needle_question, wording.needle_prefix))
    return Question(text, prefix, tuple(values))


def _sentence_ends(words: list[str]) -> list[int]:
    ends = (i for i, word in enumerate(words, 1) if re.search(r"[.!?][\"'”’)]*$", word))
    return sorted({0, *ends, len(words)})
