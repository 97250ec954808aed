"""`method=rag`: answer in context, from the chunks of the context that an encoder retrieves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

from common.device import mixed_precision
from common.errors import UserError, first_line, require_number
from common.eval.language_model import LanguageModel
from common.eval.method import Answers, InContext, Method, Model, Server
from common.eval.results import Row, corrections, merged
from common.pretrained import load_model, load_tokenizer
from common.tasks.example import Example, Question

Chunks = list[tuple[int, str]]  # each one's number and text, nearest first


class Retrieval(InContext[Model]):
    """In context, from the `k` chunks nearest to the question by cosine, in the text's order.

    Args:
        encoder: a Hub id or folder.
        pooling: `cls` or `mean`, as the encoder was trained.
        chunk: the answering model's tokens per chunk.
    """

    reads_any_length = True

    def __init__(
        self,
        reader: Model,
        name: str,
        encoder: str,
        pooling: str,
        query_prefix: str,
        passage_prefix: str,
        chunk: int,
        k: int | list[int],
    ) -> None:
        super().__init__(reader, name)
        self.k = k if isinstance(k, list) else [k]
        require_number("method.chunk", chunk, whole=True, at_least=1)
        if not self.k:
            raise UserError("method.k is empty.", "Give numbers of chunks, such as [1,4].")
        for count in self.k:
            require_number("method.k", count, whole=True, at_least=1)
        self.names = [f"{name}@{count}" for count in self.k]
        if pooling not in ("cls", "mean"):
            raise UserError(f"method.pooling={pooling} is not cls or mean.")
        self.pooling, self.chunk, self.prefixes = pooling, chunk, (query_prefix, passage_prefix)
        device = self.decoder.model.device
        try:
            self.encoder = load_model(AutoModel, encoder, unused=("pooler.",)).to(device)
            self.tokenizer = load_tokenizer(encoder)
        except Exception as error:  # the loaders raise all kinds
            raise UserError(
                f"The encoder {encoder} cannot be loaded: {first_line(error)}.",
                "Check the network, or name another with method.encoder=. It needs safetensors.",
            ) from None
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def answer(self, examples: Sequence[Example], room: int) -> Answers:
        ranked = [(example, self.retrieve(example)) for example in examples]
        answers = [
            self._continue([_from_chunks(e, chunks[:k]) for e, chunks in ranked], room)
            for k in self.k
        ]
        return (dict(zip(self.names, row, strict=True)) for row in zip(*answers, strict=True))

    def describe(self) -> Row:
        return merged(super().describe(), corrections(chunks=True))

    def tokens_held(self, length: int) -> int:
        return min(length, self.chunk * max(self.k))

    def require_fit(self, tokens: int, what: str) -> None:
        """Only the retrieved chunks have to fit."""

    def language_model(self) -> LanguageModel:
        return Method.language_model(self)

    def serve(self, context: str, room: int) -> Server:
        """Embed the chunks once. Questions are answered with the last value of `k`."""
        rank = self._index(context)

        def answer(question: Question) -> str:
            chunks = rank(question.text)[: self.k[-1]]
            return self._continue([_from_chunks(Example("", (question,)), chunks)], room)[0]

        return answer

    def weights(self) -> list[Tensor]:
        return [*super().weights(), *self.encoder.parameters()]

    def retrieve(self, example: Example) -> Chunks:
        return self._index(example.context)(example.asked) if example.context else []

    def _index(self, context: str) -> Callable[[str], Chunks]:
        # The text is cut, since decoding a slice of tokens would break a character in two.
        cuts = {0, *self.reader.prompts.tokenizer.token_starts(context)[self.chunk :: self.chunk]}
        chunks = [context[a:b] for a, b in pairwise(sorted({*cuts, len(context)}))]
        vectors = self._embed([self.prefixes[1] + chunk for chunk in chunks])

        def rank(query: str) -> Chunks:
            # An encoder cannot take a text with no tokens.
            nearness = vectors @ self._embed([self.prefixes[0] + query or "?"])[0]
            return [(i, chunks[i]) for i in nearness.argsort(descending=True, stable=True).tolist()]

        return rank

    @torch.inference_mode()
    def _embed(self, texts: list[str]) -> Tensor:
        vectors, stream = [], iter(texts)
        while texts := list(islice(stream, 32)):
            batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            with mixed_precision(self.encoder.device):
                hidden = self.encoder(**batch.to(self.encoder.device)).last_hidden_state.float()
            mask = batch.attention_mask[..., None]
            vectors.append(hidden[:, 0] if self.pooling == "cls" else (hidden * mask).sum(1))
        return F.normalize(torch.cat(vectors), dim=-1)


def _from_chunks(example: Example, chunks: Chunks) -> Example:
    return replace(example, context="\n".join(text for _, text in sorted(chunks)), tokens=None)
