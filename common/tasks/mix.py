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
from typing import Any

from common.base.hashing import digest
from common.base.plugins import find
from common.base.terminal import quantity
from common.data.held_out import HeldOut
from common.data.local import Local
from common.data.packed import PackedText
from common.data.shards import DATA_VERSION
from common.data.source import Part, Sample, Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.tasks.prompts import Prompts
from common.tasks.source import TaskSource, build_source, build_task_source
from common.tasks.task import as_list


class Mix(Source):
    """A weighted mixture of sources.

    Args:
        paths: corpora, each a file, folder or glob.
        sources: further parts by name, each with the keys of a `data` option.
        weights: the parts' relative numbers of samples, `paths` first. None weights them equally.
        validation_samples: the number of validation samples per part.
        in_context: for a model with a memory, passed to each part. All parts must then be tasks.
        for_corpora: the default `validation_share`, `column` and `cache_dir` of the corpora.
    """

    version = DATA_VERSION

    def __init__(
        self,
        context: int,
        validation_samples: int,
        paths: list[str] | None = None,
        sources: Mapping[str, Mapping[str, Any]] | None = None,
        weights: list[float] | None = None,
        validation_path: str | None = None,
        in_context: bool | None = None,
        **for_corpora: Any,
    ) -> None:
        super().__init__(context, validation_samples)
        if validation_path is not None:
            raise UserError(
                "A mixture validates on each of its parts, and takes no data.validation_path.",
                "Give it to one part, as +data.sources.<name>.validation_path=.",
            )
        if unknown := for_corpora.keys() - {"validation_share", "column", "cache_dir"}:
            raise UserError(f"There is no key data.{min(unknown)}.", "See --cfg job.")
        sizes = {"context": context, "validation_samples": validation_samples}
        built: dict[str, Source] = {}
        sources = _checked(sources)
        if paths and in_context is not None:
            raise UserError(
                "A memory trains on questions, and data.paths gives plain text.",
                "Add it as +data@data.sources.text=quotes data.sources.text.path=<files>.",
            )
        for path in map(str, paths if isinstance(paths, list) else as_list(paths)):
            name = _name_of(path, taken={*built, *sources})
            with _naming(name):
                built[name] = Local(path, **sizes, **for_corpora)
        for name, keys in sources.items():
            with _naming(name):
                kind = find("data", keys["_target_"], {})
                is_corpus = isinstance(kind, type) and issubclass(kind, PackedText)
                if in_context is not None:
                    built[name] = build_task_source({**sizes, **keys, "in_context": in_context})
                    continue
                built[name] = build_source({**sizes, **(for_corpora if is_corpus else {}), **keys})
                if built[name].context > context or keys.get("in_context") is False:
                    raise UserError(f"Its samples must be sequences of at most {context} tokens.")
        exact = _exact_weights(weights, list(built))
        shares = (float(weight / sum(exact)) for weight in exact)
        self._parts = {n: Part(built[n], share) for n, share in zip(built, shares, strict=True)}
        # Each part takes its fraction of the samples that the parts before it have left.
        fractions = (weight and weight / sum(exact[i:]) for i, weight in enumerate(exact))
        self._turns = list(zip(built.values(), fractions, strict=True))

    def parts(self) -> Mapping[str, Part]:
        return self._parts

    def use_version(self, version: int) -> None:
        self.version = version
        for source, _ in self._turns:
            source.use_version(version)

    def prepare(self, tokenizer: Tokenizer, train_samples: int) -> str:
        return self._prepare_each(lambda part, own: part.prepare(tokenizer, own), train_samples)

    def prepare_ahead(self, tokenizer: Tokenizer, train_samples: int, workers: int) -> str:
        return self._prepare_each(
            lambda part, own: part.prepare_ahead(tokenizer, own, workers), train_samples
        )

    def _prepare_each(self, prepare: Callable[[Source, int], str], train_samples: int) -> str:
        fingerprints = []
        for name, source, fraction, own in self._divide(train_samples):
            with _naming(name):
                fingerprints.append([prepare(source, own), str(fraction)])
        if self.version > 2 and len(self._parts) > 1:
            self._keep_parts_apart()
        return digest(fingerprints)

    def _keep_parts_apart(self) -> None:
        """No part trains on what another holds out."""
        held = {name: part.source.held_out() for name, part in self._parts.items()}
        for name, part in self._parts.items():
            others = (texts for other, texts in held.items() if other != name)
            if part.share:
                with _naming(name):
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

    def __init__(self, *arguments: Any, **keys: Any) -> None:
        keys.setdefault("in_context", False)
        super().__init__(*arguments, **keys)
        self.sources = [source for source, _ in self._turns if isinstance(source, TaskSource)]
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


def _taken(samples: int, fraction: Fraction) -> int:
    return math.floor(samples * fraction + Fraction(1, 2))


def _exact_weights(weights: Any, names: list[str]) -> list[Fraction]:
    """Return the weights as exact fractions, so that rounding never moves a sample."""
    if not names:
        raise UserError("data=mix has no parts.", "Add corpora, as data.paths=[books/,code/].")
    weights = [1] * len(names) if weights is None else weights
    if not isinstance(weights, list) or len(weights) != len(names):
        raise UserError(
            f"data.weights={weights} is not a list of {len(names)} weights.",
            f"Give one for each part, in this order: {', '.join(names)}.",
        )
    if not (all(type(w) in (int, float) and 0 <= w < math.inf for w in weights) and any(weights)):
        raise UserError(
            f"data.weights={weights} is not valid.", "Give non-negative numbers that are not all 0."
        )
    return [Fraction(str(weight)) for weight in weights]


def _checked(sources: Any) -> Mapping[str, Mapping[str, Any]]:
    fix = "Add a part as +data@data.sources.<name>=<a data option>, with a plain word as its name."
    if not isinstance(sources := sources or {}, Mapping):
        raise UserError("data.sources does not hold parts by name.", fix)
    for name, keys in sources.items():
        is_word = isinstance(name, str) and re.fullmatch(r"[\w-]+", name)
        if not (is_word and isinstance(keys, Mapping) and "_target_" in keys):
            raise UserError(f"data.sources.{name} is not a part of a mixture.", fix)
    return sources


def _name_of(path: str, taken: set[str]) -> str:
    """Return the last part of `path` that is not a pattern, without its extensions."""
    plain = [part for part in Path(path).parts if not re.search(r"[*?[]", part)] or [""]
    stem = re.sub(r"[^\w-]", "_", plain[-1].partition(".")[0]) or "corpus"
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


@contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the mixture's part {part}: {error}") from None
