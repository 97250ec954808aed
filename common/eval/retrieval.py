"""Answering in context from retrieved chunks, and `method=rag`, whose retriever is an encoder."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from common.base.device import full_precision
from common.eval.encoder import encoder_identity, load_encoder, own_prompts
from common.eval.language_model import LanguageModel
from common.eval.method import Answers, InContext, Method, Model, Server
from common.runs.results import Row
from common.tasks.example import Example, Question

Chunks = list[tuple[int, str]]  # each one's number and text, nearest first


class Prompted(NamedTuple):
    """A text for the encoder. Some encoders leave the prompt's tokens out of their pooling."""

    prompt: str
    text: str


@dataclass(frozen=True)
class Index:
    """Ranks the chunks of one context for a query.

    Args:
        nearness: a query -> a score for each chunk.
        search_bytes: the size of what `nearness` keeps.
    """

    chunks: list[str]
    nearness: Callable[[str], NDArray[np.float32]]
    search_bytes: int

    def __call__(self, query: str) -> Chunks:
        order = np.argsort(-self.nearness(query), stable=True)
        return [(number, self.chunks[number]) for number in order.tolist()]

    @property
    def nbytes(self) -> int:
        return self.search_bytes + sum(len(chunk.encode()) for chunk in self.chunks)


class FromChunks(InContext[Model]):
    """In context, from the `k` chunks nearest to the question, in the text's order.

    Args:
        chunk: the answering model's tokens per chunk.
    """

    reads_any_length = True

    def __init__(self, reader: Model, name: str, chunk: int, k: list[int]) -> None:
        super().__init__(reader, name)
        self.chunk, self.k, self.names = chunk, k, [f"{name}@{count}" for count in k]
        self._indexes: dict[str, Index] = {}  # of the last batch, by their context

    @abstractmethod
    def _index(self, context: str) -> Index: ...

    def answer(self, examples: Sequence[Example], max_new_tokens: int) -> Answers:
        contexts = dict.fromkeys(example.context for example in examples if example.context)
        index = self._index_of if any(example.is_shared for example in examples) else self._index
        self._indexes = {context: index(context) for context in contexts}
        ranked = [(example, self.retrieve(example)) for example in examples]
        answers = [
            self._continue([_from_chunks(e, chunks[:k]) for e, chunks in ranked], max_new_tokens)
            for k in self.k
        ]
        return (dict(zip(self.names, row, strict=True)) for row in zip(*answers, strict=True))

    def state_bytes(self, example: Example, tokens: int) -> int | None:
        """The text as UTF-8, and its index."""
        return self._index_of(example.context).nbytes if example.context else 0

    def tokens_held(self, length: int) -> int:
        return min(length, self.chunk * max(self.k))

    def require_fit(self, tokens: int, what: str) -> None:
        """Only the retrieved chunks have to fit."""

    def language_model(self) -> LanguageModel:
        return Method.language_model(self)

    def serve(self, context: str, max_new_tokens: int) -> Server:
        """Index the chunks once. Questions are answered with the last value of `k`."""
        rank = self._index(context)

        def answer(question: Question) -> str:
            chunks = rank(question.text)[: self.k[-1]]
            example = _from_chunks(Example("", (question,)), chunks)
            return self._continue([example], max_new_tokens)[0]

        return answer

    def retrieve(self, example: Example) -> Chunks:
        return self._index_of(example.context)(example.asked) if example.context else []

    def _index_of(self, context: str) -> Index:
        return self._indexes.get(context) or self._index(context)

    def _chunks(self, context: str) -> list[str]:
        # The text is cut, since decoding a slice of tokens would break a character in two.
        cuts = {0, *self.reader.prompts.tokenizer.token_starts(context)[self.chunk :: self.chunk]}
        return [context[a:b] for a, b in pairwise(sorted({*cuts, len(context)}))]


class Retrieval(FromChunks[Model]):
    """The nearest chunks are those whose vectors have the largest cosine with the question's.

    Args:
        encoder: a Hub id or folder.
        pooling, query_prefix, passage_prefix: None uses the encoder's own.
    """

    def __init__(
        self,
        reader: Model,
        name: str,
        encoder: str,
        pooling: str | None,
        query_prefix: str | None,
        passage_prefix: str | None,
        chunk: int,
        k: list[int],
    ) -> None:
        super().__init__(reader, name, chunk, k)
        self.encoder = load_encoder(encoder, pooling, self.decoder.model.device)
        own_query, own_passage = own_prompts(self.encoder, encoder)
        self.prefixes = (
            own_query if query_prefix is None else query_prefix,
            own_passage if passage_prefix is None else passage_prefix,
        )

    def loaded(self) -> list[object]:
        return [*super().loaded(), encoder_identity(self.encoder), self.prefixes]

    def facts(self, example: Example) -> Row:
        query_prefix, passage_prefix = self.prefixes
        texts = [passage_prefix + chunk for chunk in self._chunks(example.context)]
        rows = self.encoder.tokenizer([query_prefix + example.asked, *texts], verbose=False)
        is_cut = max(map(len, rows["input_ids"])) > self.encoder.max_seq_length
        return {"encoder_cut": True} if is_cut else {}

    def weights(self) -> list[Tensor]:
        return [*super().weights(), *self.encoder.parameters()]

    def _index(self, context: str) -> Index:
        chunks = self._chunks(context)
        query_prefix, passage_prefix = self.prefixes
        vectors = self._embed([Prompted(passage_prefix, chunk) for chunk in chunks])

        def nearness(query: str) -> NDArray[np.float32]:
            # An encoder cannot take a text with no tokens.
            (asked,) = self._embed([Prompted(query_prefix, query or "?")])
            with full_precision(vectors.device):
                return (vectors @ asked).cpu().numpy()

        return Index(chunks, nearness, vectors.nbytes)

    def _embed(self, texts: list[Prompted]) -> Tensor:
        """Return unit vectors [N, D] for texts that have one prompt."""
        # In bfloat16, the cosines of different chunks tie or change places.
        with full_precision(self.encoder.device):
            return self.encoder.encode(
                [each.text for each in texts],
                prompt=texts[0].prompt,
                normalize_embeddings=True,
                convert_to_tensor=True,
                show_progress_bar=False,
            )


def _from_chunks(example: Example, chunks: Chunks) -> Example:
    return replace(example, context="\n".join(text for _, text in sorted(chunks)), tokens=None)
