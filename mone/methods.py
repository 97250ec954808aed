"""The ways to answer an example: from a memory, its controls, and the baselines."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

from common.data.tokenizer import PROMPT_FORMAT, Tokenizer
from common.errors import UserError, first_line, require_number
from common.eval.results import Row, corrections
from common.pretrained import load_model, load_tokenizer
from common.tasks.example import Example, Question
from common.tasks.prompts import Prompts
from mone.model.decoding import greedy, prefill
from mone.model.loading import TINY
from mone.model.reader import OverflowedError, Reader
from mone.model.state import Memory

# One answer per example, under each name that the method reports.
Answers = Iterator[dict[str, str]]
Server = Callable[[Question], str]
OVERFLOWED = "(overflowed)"


class Method(ABC):
    """Attributes:
    names: under which it reports its answers.
    """

    def __init__(self, reader: Reader, name: str) -> None:
        self.reader, self.name, self.names = reader, name, [name]

    @property
    def prompts(self) -> Prompts:
        return self.reader.prompts

    def corrections(self) -> Row:
        """Return the setting that keeps samples from before a correction from being reused."""
        return corrections(prompt_tokens=self.prompts.differs_from_format_1())

    @abstractmethod
    def answer(self, examples: Sequence[Example], room: int) -> Answers:
        """Yield the answers, of at most `room` tokens, to each example of one batch."""

    def tokens_held(self, length: int) -> int:
        """Return the room that an example takes in a batch, as so many tokens of context."""
        return length

    def serve(self, context: str, room: int) -> Server:
        """Do once what all questions about `context` share, and return what answers one."""
        raise UserError(f"method={self.name} cannot serve.", "Use mone, icl, lora or rag.")

    def weights(self) -> list[Tensor]:
        """Return those that serving needs."""
        return list(self.reader.model.parameters())


class FromMemory(Method):
    """MoNe. As `unwritten` it asks the start weights, and as `swapped` its neighbour's memory.

    A memory can seem to work through a leak or a guessable answer; those two must be at chance.
    """

    CONTROLS = ("unwritten", "swapped")

    def __init__(self, reader: Reader, name: str, controls: bool = False) -> None:
        super().__init__(reader, name)
        self.names = list(dict.fromkeys([name, *self.CONTROLS * controls]))
        self.unwritten = reader.unwritten()

    def answer(self, examples: Sequence[Example], room: int) -> Answers:
        if "swapped" in self.names and len(examples) % 2:
            raise UserError("Memories are swapped in pairs.", "Give an even number of examples.")
        unwritten: list[Memory | None] = [self.unwritten] * len(examples)
        own = unwritten if self.names == ["unwritten"] else [self._write(e) for e in examples]
        texts, prefixes = zip(
            *((e.question.text, e.question.prefix) for e in examples), strict=True
        )
        answers = []
        for name in self.names:
            memories = unwritten if name == "unwritten" else own
            memories = [own[i ^ 1] for i in range(len(own))] if name == "swapped" else memories
            asked = [memory or self.unwritten for memory in memories]
            given = zip(self.reader.ask_many(asked, texts, room, prefixes), memories, strict=True)
            answers.append([text if memory else OVERFLOWED for text, memory in given])
        return (dict(zip(self.names, row, strict=True)) for row in zip(*answers, strict=True))

    def tokens_held(self, length: int) -> int:
        return 8 * self.reader.model.settings.segment

    def serve(self, context: str, room: int) -> Server:
        if self.name in self.CONTROLS:
            return super().serve(context, room)
        memory = self.reader.write(context)
        return lambda question: self.reader.ask(memory, question.text, room, question.prefix)

    def _write(self, example: Example) -> Memory | None:
        try:
            return self.reader.write(example.context)
        except OverflowedError:
            warnings.warn("A memory overflowed. Such examples count as wrong.", stacklevel=1)
            return None


class Echo(Method):
    """The opening of the context, which RULER's score of FWE rewards."""

    def answer(self, examples: Sequence[Example], room: int) -> Answers:
        return ({self.name: self.reader.prompts.opening(e.body, room)} for e in examples)


class InContext(Method):
    """The whole context in the prompt, never cut, also past the backbone's window."""

    @cached_property
    def prompts(self) -> Prompts:
        """The backbone's own, also beside a memory that was trained on an earlier format."""
        reader = self.reader
        if reader.tokenizer.prompt_format == PROMPT_FORMAT or reader.backbone == TINY:
            return reader.prompts
        start = Tokenizer.of_model(reader.model.backbone.name_or_path).start
        return Prompts(reader.tokenizer, reader.prompts.frame is not None, start)

    def answer(self, examples: Sequence[Example], room: int) -> Answers:
        contexts, questions = [e.context for e in examples], [e.question for e in examples]
        return ({self.name: text} for text in self._continue(contexts, questions, room))

    def serve(self, context: str, room: int) -> Server:
        """The context's keys and values are computed once, as with a server's prefix cache."""
        prompts, backbone = self.prompts, self.reader.model.backbone
        cache = prefill(backbone, prompts.shared_start(context), self._attachments())
        return lambda question: self._decode([prompts.after_shared_start(question)], room, cache)[0]

    def weights(self) -> list[Tensor]:
        return list(self.reader.model.backbone.parameters())

    def _continue(self, contexts: list[str], questions: list[Question], room: int) -> list[str]:
        pairs = zip(contexts, questions, strict=True)
        return self._decode([self.prompts.in_context(*pair) for pair in pairs], room)

    def _decode(self, prompts: list[list[int]], room: int, cache: Any = None) -> list[str]:
        reader = self.reader
        answers = greedy(
            reader.model.backbone, prompts, room, reader.stop, self._attachments(), cache=cache
        )
        return [reader.tokenizer.decode(tokens).strip() for tokens in answers]

    def _attachments(self) -> Any:
        return None


class Adapted(InContext):
    """In context, with adapters that were trained as MoNe's are."""

    def __init__(self, reader: Reader, name: str) -> None:
        super().__init__(reader, name)
        if reader.model.memories:
            raise UserError(
                "method=lora needs adapters that were trained in context, and this run's were not.",
                "Give a run of `mone train method=lora`.",
            )

    @property
    def prompts(self) -> Prompts:
        return self.reader.prompts

    def weights(self) -> list[Tensor]:
        return Method.weights(self)

    def _attachments(self) -> Any:
        return self.reader.model.attachments(None)


class Retrieval(InContext):
    """In context, from the `k` chunks nearest to the question by cosine, in the text's order.

    Args:
        encoder: a Hub id or folder.
        pooling: `cls` or `mean`, as the encoder was trained.
        chunk: the backbone's tokens per chunk.
    """

    def __init__(
        self,
        reader: Reader,
        name: str,
        encoder: str,
        pooling: str,
        query_prefix: str,
        passage_prefix: str,
        chunk: int,
        k: list[int],
    ) -> None:
        super().__init__(reader, name)
        self.k: list[Any] = k if isinstance(k, list) and k else [k]
        for key, value in (("chunk", chunk), *(("k", count) for count in self.k)):
            require_number(f"method.{key}", value, whole=True, at_least=1)
        self.names = [f"{name}@{count}" for count in self.k]
        if pooling not in ("cls", "mean"):
            raise UserError(f"method.pooling={pooling} is not cls or mean.")
        self.pooling, self.chunk, self.prefixes = pooling, chunk, (query_prefix, passage_prefix)
        try:
            self.encoder = load_model(AutoModel, encoder, unused=("pooler.",)).to(reader.device)
            self.tokenizer = load_tokenizer(encoder)
        except Exception as error:  # the loaders raise all kinds
            raise UserError(
                f"The encoder {encoder} cannot be loaded: {first_line(error)}.",
                "Check the network, or name another with method.encoder=. It needs safetensors.",
            ) from None

    def answer(self, examples: Sequence[Example], room: int) -> Answers:
        ranked = [self.retrieve(example) for example in examples]
        questions = [example.question for example in examples]
        answers = [
            self._continue([_joined(chunks[:k]) for chunks in ranked], questions, room)
            for k in self.k
        ]
        return (dict(zip(self.names, row, strict=True)) for row in zip(*answers, strict=True))

    def corrections(self) -> Row:
        return corrections(prompt_tokens=self.prompts.differs_from_format_1(), chunks=True)

    def tokens_held(self, length: int) -> int:
        return min(length, self.chunk * max(self.k))

    def serve(self, context: str, room: int) -> Server:
        """The chunks are embedded once. It answers with the last `k`."""
        rank = self._index(context)
        return lambda q: self._continue([_joined(rank(q)[: self.k[-1]])], [q], room)[0]

    def weights(self) -> list[Tensor]:
        return [*super().weights(), *self.encoder.parameters()]

    def retrieve(self, example: Example) -> list[tuple[int, str]]:
        """Return each chunk's number and text, nearest first."""
        return self._index(example.context)(example.question)

    def _index(self, context: str) -> Callable[[Question], list[tuple[int, str]]]:
        # The text is cut, since decoding a slice of tokens would break a character in two.
        cuts = {0, *self.reader.tokenizer.token_starts(context)[self.chunk :: self.chunk]}
        chunks = [context[a:b] for a, b in pairwise(sorted({*cuts, len(context)}))]
        vectors = self._embed([self.prefixes[1] + chunk for chunk in chunks])

        def rank(question: Question) -> list[tuple[int, str]]:
            nearness = vectors @ self._embed([self.prefixes[0] + question.text])[0]
            return [(i, chunks[i]) for i in nearness.argsort(descending=True, stable=True).tolist()]

        return rank

    @torch.inference_mode()
    def _embed(self, texts: list[str]) -> Tensor:
        vectors, stream = [], iter(texts)
        while texts := list(islice(stream, 32)):
            batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            hidden = self.encoder(**batch.to(self.reader.device)).last_hidden_state
            mask = batch.attention_mask[..., None]
            vectors.append(hidden[:, 0] if self.pooling == "cls" else (hidden * mask).sum(1))
        return F.normalize(torch.cat(vectors), dim=-1)


def _joined(chunks: list[tuple[int, str]]) -> str:
    return "\n".join(text for _, text in sorted(chunks))
