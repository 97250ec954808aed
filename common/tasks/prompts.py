"""From questions and examples to tokens, the same in training and evaluation."""

from collections.abc import Sequence
from functools import cached_property

from common.data.tokenizer import Tokenizer
from common.tasks.example import Example, Question

PROBE = Question("A", "", ("1",))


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
        """A space comes before the answer's prefix, also after a chat template, as in RULER."""
        reply = f" {prefix}" if prefix else ""
        if self.frame is None:
            return self.plain(text + reply)
        return self.tokenizer.encode_chat(text, reply)

    def in_context(self, context: str, question: Question) -> list[int]:
        return self.question(f"{context}\n{question.text}", question.prefix)

    def of(self, example: Example) -> list[int]:
        """Return the whole prompt: the context, and then the first question."""
        if example.tokens is not None:
            return list(example.tokens)
        return self._framed(example, example.context + example.separator, example.question)

    def alone(self, example: Example, question: Question | None = None) -> list[int]:
        """Return a question without its context, by default the first. It is never empty."""
        return self._framed(example, "", question or example.question) or self.plain("\n")

    def _framed(self, example: Example, before: str, question: Question) -> list[int]:
        if example.chat:
            return self.question(before + question.text, question.prefix)
        return self.plain(before + question.text + (question.prefix and f" {question.prefix}"))

    def shared_start(self, context: str) -> list[int]:
        """Return the part of `in_context` that is the same for every question."""
        return self.in_context(context, PROBE)[: -len(self.after_shared_start(PROBE))]

    def after_shared_start(self, question: Question) -> list[int]:
        # After a stand-in for the context, so that it is not tokenized as the start of a text.
        return self.in_context("a", question)[self._stand_in_tokens :]

    @cached_property
    def _stand_in_tokens(self) -> int:
        if self.frame is None:
            return len(self.plain("a\n"))
        pairs = zip(self.question("a\na"), self.question("a\nz"), strict=False)
        return next(index for index, (one, other) in enumerate(pairs) if one != other)

    def answer(self, question: Question) -> list[int]:
        text = question.target or " " + " ".join(question.answers)
        return [*self.tokenizer.encode_continuation(text), self.tokenizer.end_id]

    def opening(self, text: str, tokens: int) -> str:
        """Return the first `tokens` tokens of `text`, as text."""
        return self.tokenizer.decode(self.tokenizer.encode(text[: 64 * tokens])[:tokens])

    def count(self, example: Example) -> int:
        return len(self.of(example))


class PiecewisePrompts(Prompts):
    """Prompt format 1: a template, a question and an answer are tokenized one by one."""

    def question(self, text: str, prefix: str = "") -> list[int]:
        if self.frame is None:
            return super().question(text, prefix)
        (before, after), encode = self.frame, self.tokenizer.encode
        return [*before, *encode(text), *after, *encode(prefix)]

    def answer(self, question: Question) -> list[int]:
        return [*self.tokenizer.encode(" " + " ".join(question.answers)), self.tokenizer.end_id]


def trained_prompts(tokenizer: Tokenizer, chat: bool) -> Prompts:
    """Return the prompts that the model of `tokenizer` is trained on."""
    if tokenizer.prompt_format == 1:
        return PiecewisePrompts(tokenizer, chat)
    return Prompts(tokenizer, chat, tokenizer.start)
