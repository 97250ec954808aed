"""A method answers any task's examples with a loaded model, and knows nothing of their scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Generic, Protocol, TypeVar

from torch import Tensor, nn
from transformers import Cache

from common.base.hashing import digest
from common.errors import UserError
from common.eval.decoding import Decoder, prefill
from common.eval.identity import config_identity, tokenizer_identity, weights_identity
from common.eval.language_model import LanguageModel
from common.runs.results import Row
from common.tasks.example import Example, Question
from common.tasks.prompts import Prompts

# One answer per example, under each name that the method reports.
Answers = Iterator[dict[str, str]]
Server = Callable[[Question], str]
OVERFLOWED = "(overflowed)"  # in place of an answer. It scores 0.


class TextModel(Protocol):
    """A loaded model, as a method sees it."""

    @property
    def model(self) -> nn.Module:
        """All of its weights."""

    @property
    def prompts(self) -> Prompts:
        """The prompt format that it was trained on, which sizes every method's examples."""

    @property
    def decoder(self) -> Decoder:
        """The plain language model, with nothing attached."""

    def describe(self, prompts: Prompts) -> Row:
        """Return what its answers to `prompts` depend on."""


Model = TypeVar("Model", bound=TextModel)


class Method(ABC, Generic[Model]):
    """A subclass defines `answer`. Its further arguments are keys of its `method` config.

    Attributes:
        reader: the model that it answers with.
        names: the names under which it reports its answers.
        options: the config keys that its scores depend on.
        swaps: it is a control that needs another example's context; see `answer_swapped`.
        reads_any_length: tasks should not truncate documents to the model's context for it.
    """

    options: Mapping[str, object] = MappingProxyType({})
    swaps = False
    reads_any_length = False

    def __init__(self, reader: Model, name: str) -> None:
        self.reader, self.name, self.names = reader, name, [name]

    @abstractmethod
    def answer(self, examples: Sequence[Example], max_new_tokens: int) -> Answers:
        """Yield the answers, each of at most `max_new_tokens`, to each example of one batch."""

    def answer_swapped(
        self, examples: Sequence[Example], others: Sequence[str], max_new_tokens: int
    ) -> Answers:
        """Like `answer`, with a context for each example that is not its own."""
        return self.answer(examples, max_new_tokens)

    @property
    def prompts(self) -> Prompts:
        return self.reader.prompts

    @cached_property
    def identity(self) -> str:
        """A hash of all that was loaded from files. Samples are reused only if it agrees."""
        return digest(self.loaded())

    def loaded(self) -> list[object]:
        """Return what stands for the weights, the config and the tokenizer."""
        reader, decoder, prompts = self.reader, self.reader.decoder, self.prompts
        parts = [weights_identity(reader.model), config_identity(decoder.model.config)]
        if isinstance(reader, LanguageModel):
            parts.append(tokenizer_identity(reader.tokenizer))
        tokens = [prompts.tokenizer.fingerprint, prompts.tokenizer.chat_template, prompts.start]
        return [*parts, *tokens, prompts.tokenizer.prompt_format, sorted(decoder.stop)]

    def describe(self) -> Row:
        """Return what its answers depend on. Samples are reused only if that agrees."""
        return self.reader.describe(self.prompts) | dict(self.options)

    def facts(self, example: Example) -> Row:
        """Return what to store beside its answer to an example."""
        return {}

    def state_bytes(self, example: Example, tokens: int) -> int | None:
        """Return how much it keeps of a context to answer from, if that is known.

        Args:
            tokens: the length of the example's whole prompt.
        """
        return None

    def with_controls(self) -> list["Method[Model]"]:
        """Return this method and its controls, which should fail where it works."""
        return [self, Echo(self.reader, "echo")]

    def tokens_held(self, length: int) -> int:
        """Return how many tokens an example of this length occupies in a batch."""
        return length

    def require_fit(self, tokens: int, what: str) -> None:
        """Refuse an example of `tokens` tokens if it is too long for the method."""

    def language_model(self) -> LanguageModel:
        """Return the model for an evaluation that has no questions, such as a perplexity."""
        raise UserError(
            f"This evaluation scores a plain language model, so it cannot use method={self.name}.",
            "Choose an eval= that asks questions, such as niah, longbench or recall_qa.",
        )

    def serve(self, context: str, max_new_tokens: int) -> Server:
        """Process `context` once, and return a function that answers a question about it."""
        raise UserError(f"method={self.name} cannot serve.", "Choose another method=, such as icl.")

    def weights(self) -> list[Tensor]:
        """Return the weights that serving needs."""
        return list(self.reader.model.parameters())


class Echo(Method[Model]):
    """A control that copies the start of the context, which RULER's FWE score rewards."""

    def answer(self, examples: Sequence[Example], max_new_tokens: int) -> Answers:
        return ({self.name: self.prompts.opening(e.body, max_new_tokens)} for e in examples)

    def with_controls(self) -> list[Method[Model]]:
        return [self]


class InContext(Method[Model]):
    """Answers with the whole context in the prompt, even beyond the model's window.

    Attributes:
        chat: whether to use the tokenizer's chat template. None: as the model's own prompts do.
    """

    chat: bool | None = None

    @property
    def decoder(self) -> Decoder:
        decoder = self.reader.decoder
        is_its_own = self.chat in (None, decoder.prompts.frame is not None)
        return decoder if is_its_own else replace(decoder, prompts=self._chosen_prompts)

    @property
    def prompts(self) -> Prompts:
        return self.decoder.prompts

    def answer(self, examples: Sequence[Example], max_new_tokens: int) -> Answers:
        return ({self.name: text} for text in self._continue(examples, max_new_tokens))

    def describe(self) -> Row:
        chat = {"chat": self.prompts.frame is not None} if self._has_another_template else {}
        return super().describe() | chat

    def require_fit(self, tokens: int, what: str) -> None:
        self.decoder.require_fit(tokens, what)

    def language_model(self) -> LanguageModel:
        if isinstance(self.reader, LanguageModel):
            return self.reader
        model, tokenizer = self.decoder.model, copy(self.prompts.tokenizer)
        tokenizer.start = self.prompts.start
        return LanguageModel(
            model,
            tokenizer.to_transformers(),
            self.prompts,
            context=model.config.max_position_embeddings,
            method=self.name,
            settings=self.reader.describe(self.prompts),
        )

    def serve(self, context: str, max_new_tokens: int) -> Server:
        """The context's keys and values are computed once, as with a server's prefix cache."""
        decoder, cache = self.prefilled(self.prompts.shared_start(context))

        def answer(question: Question) -> str:
            prompt = decoder.prompts.after_shared_start(question)
            (text,) = decoder.generate([prompt], max_new_tokens, cache)
            return decoder.shown(text)

        return answer

    def prefilled(self, tokens: list[int]) -> tuple[Decoder, Cache]:
        """Return the KV cache of a prompt's start, and the decoder that continues it."""
        decoder = self.decoder
        return decoder, prefill(decoder.model, tokens)

    def weights(self) -> list[Tensor]:
        return list(self.decoder.model.parameters())

    @cached_property
    def _chosen_prompts(self) -> Prompts:
        own = self.reader.decoder.prompts
        return Prompts(own.tokenizer, bool(self.chat), own.start)

    @property
    def _has_another_template(self) -> bool:
        return (self.prompts.frame is None) != (self.reader.prompts.frame is None)

    def _continue(self, examples: Sequence[Example], max_new_tokens: int) -> list[str]:
        decoder = self.decoder
        if self._has_another_template:  # the tokens of a truncated prompt are in the model's own
            examples = [replace(e, tokens=None) if e.cut and e.chat else e for e in examples]
        prompts = [decoder.prompts.of(example) for example in examples]
        decoder.require_fit(
            max(map(len, prompts)) + max_new_tokens, f"A prompt of method={self.name}"
        )
        texts = decoder.generate(prompts, max_new_tokens)
        return [decoder.shown(text, not e.chat) for text, e in zip(texts, examples, strict=True)]
