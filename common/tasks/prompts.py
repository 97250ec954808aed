"""From questions and examples to tokens, the same in training and evaluation."""

from common.data.tokenizer import Tokenizer
from common.tasks.example import Example, Question


class Prompts:
    """With `chat`, a question goes into the tokenizer's chat template, if it has one."""

    def __init__(self, tokenizer: Tokenizer, chat: bool) -> None:
        self.tokenizer = tokenizer
        self.frame = tokenizer.chat_frame() if chat else None

    def question(self, text: str, prefix: str = "") -> list[int]:
        encode = self.tokenizer.encode
        if self.frame is None:
            return encode(f"{text} {prefix}" if prefix else text)
        before, after = self.frame
        return [*before, *encode(text), *after, *encode(prefix)]

    def in_context(self, context: str, question: Question) -> list[int]:
        return self.question(f"{context}\n{question.text}", question.prefix)

    def answer(self, question: Question) -> list[int]:
        return [*self.tokenizer.encode(" " + " ".join(question.answers)), self.tokenizer.end_id]

    def count(self, example: Example) -> int:
        return len(self.in_context(example.context, example.question))
