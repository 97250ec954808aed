"""From questions and examples to tokens, the same in training and evaluation."""

from collections.abc import Sequence

from common.data.tokenizer import Tokenizer
from common.tasks.example import Example, Question


class Prompts:
    """With `chat`, a question goes into the tokenizer's chat template, if it has one.

    Args:
        start: what begins a prompt that is in no template, such as Llama's first token.
    """

    def __init__(self, tokenizer: Tokenizer, chat: bool, start: Sequence[int] = ()) -> None:
        self.tokenizer, self.start = tokenizer, list(start)
        self.frame = tokenizer.chat_frame() if chat else None

    def plain(self, text: str) -> list[int]:
        return self.start + self.tokenizer.encode(text)

    def question(self, text: str, prefix: str = "") -> list[int]:
        encode = self.tokenizer.encode
        if self.frame is None:
            return self.plain(f"{text} {prefix}" if prefix else text)
        before, after = self.frame
        return [*before, *encode(text), *after, *encode(prefix)]

    def in_context(self, context: str, question: Question) -> list[int]:
        return self.question(f"{context}\n{question.text}", question.prefix)

    def shared_start(self, context: str) -> list[int]:
        """Return the part of `in_context` that is the same for every question."""
        start = self.start if self.frame is None else self.frame[0]
        return [*start, *self.tokenizer.encode(f"{context}\n")]

    def after_shared_start(self, question: Question) -> list[int]:
        start = self.start if self.frame is None else self.frame[0]
        return self.question(question.text, question.prefix)[len(start) :]

    def answer(self, question: Question) -> list[int]:
        return [*self.tokenizer.encode(" " + " ".join(question.answers)), self.tokenizer.end_id]

    def opening(self, text: str, tokens: int) -> str:
        """Return what an echo of `text` would say in so many tokens."""
        return self.tokenizer.decode(self.tokenizer.encode(text[: 64 * tokens])[:tokens])

    def count(self, example: Example) -> int:
        return len(self.in_context(example.context, example.question))
