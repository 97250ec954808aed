"""`data=mix`: corpora and tasks in one order of samples, each with its weight.

With the weights 2 and 1, each part goes through its own samples in its own order:

    index    0    1    2    3    4    5
    sample   a0   b0   a1   a2   b1   a3
"""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from functools import reduce
from operator import or_
from pathlib import Path

from common.base.hashing import digest
from common.base.terminal import quantity
from common.config import data
from common.config.values import Values
from common.data.held_out import HeldOut
from common.data.rules import RULES, DataRules
from common.data.source import Part, Sample, Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.prompts import Prompts
from common.tasks.source import TaskSource


class Mix(Source):
    """A weighted mixture. Each part is validated on `validation_samples` of its own."""

    def __init__(
        self, keys: data.Mix, sources: Mapping[str, Source], rules: DataRules = RULES
    ) -> None:
        super().__init__(keys.context, keys.validation_samples)
        self.rules, exact = rules, _exact_weights(keys.weights, list(sources))
        shares = (float(weight / sum(exact)) for weight in exact)
        self._parts = {n: Part(sources[n], share) for n, share in zip(sources, shares, strict=True)}
        # Each part takes its fraction of the samples that the parts before it have left.
        fractions = (weight and weight / sum(exact[i:]) for i, weight in enumerate(exact))
        self._turns = list(zip(sources.values(), fractions, strict=True))

    def parts(self) -> Mapping[str, Part]:
        return self._parts

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        return self._prepare_each(lambda part, own: part.prepare(tokenizer, own), train_samples)

    def prepare_ahead(self, tokenizer: Tokenizer, train_samples: int, workers: int) -> str:
        return self._prepare_each(
            lambda part, own: part.prepare_ahead(tokenizer, own, workers), train_samples
        )

    def _prepare_each(self, prepare: Callable[[Source, int], str], train_samples: int) -> str:
        fingerprints = []
        for name, source, fraction, own in self._divide(train_samples):
            with naming(name):
                fingerprints.append([prepare(source, own), str(fraction)])
        if self.rules.filters_held_out and len(self._parts) > 1:
            self._keep_parts_apart()
        return digest(fingerprints)

    def _keep_parts_apart(self) -> None:
        """No part trains on what another holds out."""
        held = {name: part.source.held_out() for name, part in self._parts.items()}
        for name, part in self._parts.items():
            others = (texts for other, texts in held.items() if other != name)
            if part.share:
                with naming(name):
                    part.source.keep_out(reduce(or_, others))

    def held_out(self) -> HeldOut:
        return reduce(or_, (part.source.held_out() for part in self._parts.values()))

    def keep_out(self, held: HeldOut) -> None:
        for part in self._parts.values():
            if part.share:
                part.source.keep_out(held)

    def print_plan(self, train_samples: int) -> None:
        for name, source, _, own in self._divide(train_samples):
            samples = quantity(own, "training sample")
            print(f"{name}: {samples} ({self._parts[name].share:.1%})", file=sys.stderr)
            source.print_plan(own)

    def _divide(self, samples: int) -> Iterator[tuple[str, Source, Fraction, int]]:
        for name, (source, fraction) in zip(self._parts, self._turns, strict=True):
            samples -= (own := _taken(samples, fraction))
            yield name, source, fraction, own

    def train_sample(self, seed: int, index: int) -> Sample:
        source, own = self.locate(index)
        return source.train_sample(seed, own)

    def validation_sample(self, index: int) -> Sample:
        source, own = self.locate(index)
        return source.validation_sample(own % source.validation_samples)

    def target_count(self, seed: int, index: int) -> int:
        source, own = self.locate(index)
        return source.target_count(seed, own)

    def locate(self, index: int) -> tuple[Source, int]:
        """Return the part that gives a sample, and the sample's index there."""
        for source, fraction in self._turns:
            if _taken(index + 1, fraction) > (before := _taken(index, fraction)):
                return source, before
            index -= before
        raise AssertionError("The last part with a weight takes all that is left.")


class TaskMix(Mix):
    """A mixture of tasks only, with the interface of a single `TaskSource`."""

    easy_samples = 0

    def __init__(
        self, keys: data.Mix, sources: Mapping[str, Source], rules: DataRules = RULES
    ) -> None:
        super().__init__(keys, sources, rules)
        self.sources = [source for source in sources.values() if isinstance(source, TaskSource)]
        self.chat = self.sources[0].chat
        if any(source.chat != self.chat for source in self.sources):
            raise UserError(
                "Some parts of the mixture use the chat template, and others do not.",
                "Give each the same data.sources.<name>.chat.",
            )
        self.answers_are_spans = all(source.answers_are_spans for source in self.sources)

    @property
    def prompts(self) -> Prompts:
        return self.sources[0].prompts

    def use_tokenizer(self, tokenizer: Tokenizer) -> None:
        for source in self.sources:
            source.use_tokenizer(tokenizer)


def parts_of(mix: data.Mix) -> dict[str, data.Data]:
    """Return each part's keys by its name, in the order of the weights."""
    if mix.paths and mix.in_context is not None:
        raise UserError(
            "A memory trains on questions, and data.paths gives plain text.",
            "Add it as +data@data.sources.text=quotes data.sources.text.path=<files>.",
        )
    sources = mix.sources or {}
    corpora: dict[str, Values] = {}
    for path in mix.paths:
        corpora[_name_of(path, taken={*corpora, *sources})] = {"_target_": "local", "path": path}
    return {name: mix.part(keys) for name, keys in (corpora | sources).items()}


def _taken(samples: int, fraction: Fraction) -> int:
    return math.floor(samples * fraction + Fraction(1, 2))


def _exact_weights(weights: list[float] | None, names: list[str]) -> list[Fraction]:
    """Return the weights as exact fractions, so that rounding never moves a sample."""
    if not names:
        raise UserError("data=mix has no parts.", "Add corpora, as data.paths=[books/,code/].")
    weights = [1] * len(names) if weights is None else weights
    if len(weights) != len(names):
        raise UserError(
            f"data.weights={weights} is not a list of {len(names)} weights.",
            f"Give one for each part, in this order: {', '.join(names)}.",
        )
    if not any(weights):
        raise UserError("All of data.weights are 0.", "Give some part a weight.")
    return [Fraction(str(weight)) for weight in weights]


def _name_of(path: str, taken: set[str]) -> str:
    """Return the last part of `path` that is not a pattern, without its extensions."""
    plain = [part for part in Path(path).parts if not re.search(r"[*?[]", part)] or [""]
    stem = re.sub(r"[^\w-]", "_", plain[-1].partition(".")[0]) or "corpus"
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


@contextmanager
def naming(part: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the mixture's part {part}: {error}") from None
