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
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from itertools import chain, repeat
from typing import Any, NamedTuple

from common.base.hashing import stable_hash
from common.errors import UserError, require_number
from common.tasks.example import Example, Question, distinct_draws, largest_that_fits
from common.tasks.frequent_words import (
    LEAST_UNTIED,
    SHORTEST_FOR_VOCABULARY,
    frequent_words,
    is_tied,
)
from common.tasks.haystack import WITHOUT_SENTENCES, Haystack
from common.tasks.wording import WORDINGS, Wording, needle_wording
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
TASKS = (*NEEDLES, "fwe")
ALL_TASKS = (*TASKS, *PROBES)
TRAINING_ONLY = ("decoys",)
DEPTHS = [round(100 * index / 39) / 100 for index in range(40)]
UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"


@dataclass(frozen=True)
class Ruler:
    """The settings of RULER's tasks.

    Args:
        wording: a key of `WORDINGS`.
        haystack: see `Haystack`.
        any_offset: put needles between any two words, not at 40 depths between sentences.
        keys: draw keys from this many nouns. None: any adjective-noun.
        values: the smallest and the largest value.
        room: the answer's token budget. None: 128 for needles and 50 for FWE.
        fwe_vocabulary: the different words of an example. None: one per 50 tokens.
        fwe_pool: draw those from this many nouns. None: six random letters each.
        decoys: the fraction of a training haystack's words that are replaced by parts of values.
    """

    wording: str = "ruler"
    haystack: str = "essays"
    any_offset: bool = False
    keys: int | None = None
    values: tuple[int, int] = (1_000_000, 9_999_999)
    room: int | None = None
    fwe_vocabulary: int | None = None
    fwe_pool: int | None = None
    decoys: float = 0.0

    def __post_init__(self) -> None:
        if self.wording not in WORDINGS:
            raise UserError(f"data.wording={self.wording} is not one of {', '.join(WORDINGS)}.")
        if not isinstance(self.values, list | tuple) or len(self.values) != 2:
            raise UserError(f"data.values={self.values} is not a pair like [100,999].")
        object.__setattr__(self, "values", tuple(self.values))
        require_number("data.values", self.values[0], whole=True, at_least=0)
        require_number("data.values", self.values[1], whole=True, at_least=self.values[0] + 9)
        require_number("data.decoys", self.decoys, at_least=0, at_most=1)
        limits = {
            "keys": (64, len(key_words())),
            "room": (1, None),
            "fwe_pool": (5, MOST_CODED_WORDS),
            "fwe_vocabulary": (5, self.fwe_pool),
        }
        for key, (least, most) in limits.items():
            if (value := getattr(self, key)) is not None:
                require_number(f"data.{key}", value, whole=True, at_least=least, at_most=most)
        _ = self._haystack

    def changes(self) -> dict[str, Any]:
        """Return the settings of a test example that are not RULER's."""
        default = {field.name: field.default for field in fields(self)}
        ours = {key: value for key, value in asdict(self).items() if key not in TRAINING_ONLY}
        return {key: value for key, value in ours.items() if value != default[key]}

    def describe(self, task: str) -> dict[str, Any]:
        """Return what a task's results depend on, besides the seed."""
        prose = self._haystack_of(KINDS[task]).digest() if task in KINDS else None
        return {"not_ruler": self.changes()} | ({"data": prose} if prose else {})

    def use_version(self, version: int) -> None:
        self._haystack.use_version(version)

    def haystacks(self, task: str) -> list[Haystack]:
        """Return the task's haystack. FWE has none."""
        return [self._haystack_of(KINDS[task])] if task in KINDS else []

    def room_for(self, task: str) -> int:
        return self.room or (50 if task == "fwe" else 128)

    def example(
        self, task: str, length: int, seed: str, held_out: bool, count: Callable[[Example], int]
    ) -> Example:
        """Return the largest example whose prompt (by `count`) and answer fit in `length`."""
        (build, least), room = self._draw(task, length, seed, held_out), self.room_for(task)
        size = largest_that_fits(lambda n: count(build(n)) + room, least, length, task)
        while task == "fwe" and is_tied(size):
            size -= 1
        return build(size)

    def needs(
        self, task: str, length: int, seeds: Iterable[str], count: Callable[[Example], int]
    ) -> int:
        """Return the tokens of the first held-out example that `length` is too short for, or 0."""
        if task == "fwe" and not self.fwe_vocabulary and length < SHORTEST_FOR_VOCABULARY:
            return SHORTEST_FOR_VOCABULARY
        for seed in seeds:
            build, least = self._draw(task, length, seed, True)
            if (tokens := count(build(least)) + self.room_for(task)) > length:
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
            sizes = length, self.fwe_vocabulary, self.fwe_pool
            return frequent_words(generator, WORDINGS[self.wording], *sizes), LEAST_UNTIED
        return self._needles(generator, KINDS[task], length, held_out), 0

    @cached_property
    def _haystack(self) -> Haystack:
        return Haystack(str(self.haystack))

    def _haystack_of(self, kind: Needles) -> Haystack:
        return Haystack("noise") if kind.in_noise else self._haystack

    def _needles(
        self, generator: random.Random, kind: Needles, length: int, held_out: bool
    ) -> Callable[[int], Example]:
        count = kind.keys * kind.values_per_key
        asked = 1 if kind.last_counts else kind.keys_asked * kind.values_per_key
        wording = needle_wording(self.wording, asked > 1, kind.uuids)
        haystack = self._haystack_of(kind)
        units = haystack.draw(generator, held_out, length)
        if self.decoys and not held_out:
            units = [self._or_decoy(unit, generator, kind) for unit in units]
        keys = self._keys(generator, kind, held_out) * kind.values_per_key
        values = distinct_draws(
            count, lambda: self._value(generator, kind), "values", " ".join(units)
        )
        at_random = self.any_offset or haystack.name in WITHOUT_SENTENCES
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
            return Example(context, questions, candidate, asked_depth, words, lead, stale)

        return build

    def _value(self, generator: random.Random, kind: Needles) -> str:
        if kind.uuids:
            return str(uuid.UUID(int=generator.getrandbits(128), version=4))
        return str(generator.randint(*self.values))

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
            if self.keys is None:
                key = "-".join(generator.choice(word_list(k)) for k in ("adjective", "noun"))
            else:
                key = key_words()[generator.randrange(self.keys)]
            if held_out in (None, stable_hash(key) % 5 == 0):
                return key


def comparability_note(rows: Iterable[dict[str, Any]]) -> str:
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
