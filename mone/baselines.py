"""The baselines that answer in context: from a whole KV cache, an evicted one, or from retrieval.

Each uses the plain backbone. Its `Adapted` form has the adapters of `mone train method=lora`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Cache

from common.base.rotary import depends_on_length
from common.errors import UserError
from common.eval.bm25 import Bm25
from common.eval.decoding import Decoder
from common.eval.language_model import LanguageModel
from common.eval.method import Answers, InContext, Method, TextModel
from common.eval.retrieval import Retrieval
from common.runs.results import Row
from common.tasks.example import Example, Question
from mone import eviction
from mone.model.backbone import OPTIONS, window_of
from mone.model.network import MoNe, State
from mone.model.reader import Reader

NO_QUESTION = Question("\0", "", ())  # a prompt with it ends otherwise than any real one


def require_reader(model: TextModel, what: str) -> Reader:
    if not isinstance(model, Reader):
        raise UserError(f"{what} needs a run of `mone train`.", "Give one to `mone eval`.")
    return model


def bytes_of(state: State) -> int:
    return sum(tensor.nbytes for layer in state.values() for tensor in layer)


class Cached(InContext[Reader]):
    """In context. The questions that share a document continue one KV cache of it."""

    def __init__(self, reader: Reader, name: str) -> None:
        super().__init__(require_reader(reader, f"method={name}"), name)
        self._last: tuple[list[int], Decoder, Cache] | None = None

    def answer(self, examples: Sequence[Example], max_new_tokens: int) -> Answers:
        if not any(map(self._uses_cache, examples)):
            return super().answer(examples, max_new_tokens)
        return ({self.name: self._answer_one(example, max_new_tokens)} for example in examples)

    def state_bytes(self, example: Example, tokens: int) -> int | None:
        return tokens * eviction.bytes_per_token(self.reader.model.backbone)

    def _uses_cache(self, example: Example) -> bool:
        return example.is_shared and not depends_on_length(self.reader.model.backbone.config)

    def _answer_one(self, example: Example, max_new_tokens: int) -> str:
        example = replace(example, tokens=None)
        prompt = self.prompts.of(example)
        unasked = self.prompts.of(replace(example, questions=(NO_QUESTION,)))
        same = takewhile(lambda pair: pair[0] == pair[1], zip(prompt[:-1], unasked, strict=False))
        if not (start := [token for token, _ in same]):
            return self._continue([example], max_new_tokens)[0]
        if self._last is None or self._last[0] != start:
            self._last = None  # which frees it first
            self._last = start, *self.prefilled(start)
        _, decoder, cache = self._last
        (text,) = decoder.generate([prompt[len(start) :]], max_new_tokens, cache)
        return decoder.shown(text, not example.chat)


class Evicting(Cached):
    """In context, from a KV cache that was cut to a fixed size before the question came.

    Args:
        bytes: the cache's size. None: that of the memory that the run's `memory` keys describe.
        factor: multiplies the size.
        block: the tokens that are read between two evictions.
    """

    reads_any_length = True
    rule: ClassVar[eviction.Rule]

    def __init__(
        self, reader: Reader, name: str, bytes: int | None, factor: float, block: int
    ) -> None:
        super().__init__(reader, name)
        backbone = reader.model.backbone
        has_plain_layers = 0 in (getattr(backbone.config, "no_rope_layers", None) or ())
        if depends_on_length(backbone.config) or has_plain_layers:
            raise UserError(
                f"method={name} needs the same rotary positions in every layer and at any length.",
                "Choose another method=, or a run with another backbone.",
            )
        size, per_token = factor * (bytes or _memory_bytes(reader)), self._bytes_per_token
        self.budget, self.block = int(size // per_token), block
        if self.budget <= eviction.SINKS:
            raise UserError(
                f"A KV cache of {size:,.0f} bytes holds {self.budget} tokens of this backbone.",
                f"Raise method.bytes or method.factor, to {(eviction.SINKS + 1) * per_token:,} "
                "bytes at least.",
            )

    def renumbers(self, tokens: int) -> bool:
        """Whether the entries that stay of a text of this length get new positions."""
        return True

    def prefilled(self, tokens: list[int]) -> tuple[Decoder, Cache]:
        decoder, rule, renumber = self.decoder, type(self).rule, self.renumbers(len(tokens))
        cache = eviction.read_within(decoder.model, tokens, rule, self.budget, self.block, renumber)
        return decoder, cache

    def describe(self) -> Row:
        """The budget stands for the keys that set it."""
        others = {k: v for k, v in super().describe().items() if k not in ("bytes", "factor")}
        return others | {"cache_tokens": self.budget}

    def state_bytes(self, example: Example, tokens: int) -> int | None:
        return min(tokens, self.budget) * self._bytes_per_token

    def tokens_held(self, length: int) -> int:
        return min(length, self.budget + self.block)

    def language_model(self) -> LanguageModel:
        return Method.language_model(self)

    def _uses_cache(self, example: Example) -> bool:
        return True

    @property
    def _bytes_per_token(self) -> int:
        return eviction.bytes_per_token(self.reader.model.backbone)


class Streaming(Evicting):
    rule = eviction.streaming_scores


class KeyDiff(Evicting):
    rule = eviction.keydiff_scores

    def renumbers(self, tokens: int) -> bool:
        """Its paper keeps the text's positions, which a backbone cannot read past its window."""
        return tokens >= window_of(self.reader.model.backbone)


class Adapted(Cached):
    """In context, with adapters that were trained as MoNe's are."""

    def __init__(self, reader: Reader, name: str) -> None:
        super().__init__(reader, name)
        if reader.model.memories:
            raise UserError(
                "method=lora and adapters=true need adapters that were trained in context, and "
                "this run's were not.",
                "Give a run of `mone train method=lora`.",
            )

    @property
    def decoder(self) -> Decoder:
        return self.reader.decoder_with([])

    def weights(self) -> list[Tensor]:
        return Method.weights(self)


class AdaptedRetrieval(Retrieval[Reader], Adapted):
    pass


class AdaptedBm25(Bm25[Reader], Adapted):
    pass


class AdaptedStreaming(Streaming, Adapted):
    pass


class AdaptedKeyDiff(KeyDiff, Adapted):
    pass


def _memory_bytes(reader: Reader) -> int:
    """A run of `method=lora` has no memory, so one is built without weights."""
    config, settings = reader.model.backbone.config, reader.model.settings
    with torch.device("meta"):
        model = MoNe(AutoModelForCausalLM.from_config(config, **OPTIONS), settings)
        return bytes_of(model.unwritten())
