"""The methods that need a MoNe run: its memory, that memory's controls, and its adapters."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from common.errors import UserError
from common.eval.decoding import Decoder
from common.eval.language_model import LanguageModel
from common.eval.method import Answers, Echo, InContext, Method, Server, TextModel
from common.eval.retrieval import Retrieval
from common.tasks.example import Example
from mone.model.backbone import window_of
from mone.model.reader import Reader
from mone.model.state import Memory, checksum

__all__ = ["Adapted", "Echo", "FromMemory", "InContext", "Method", "Retrieval"]

OVERFLOWED = "(overflowed)"


def require_reader(model: TextModel, what: str) -> Reader:
    if not isinstance(model, Reader):
        raise UserError(f"{what} needs a run of `mone train`.", "Give one to `mone eval`.")
    return model


class FromMemory(Method[Reader]):
    """MoNe. `unwritten` answers from the initial memory, and `swapped` from a neighbour's.

    Those two controls must score at chance, or else answers are leaking or can be guessed.

    Args:
        context: a text file, which the memory holds in an evaluation that has no contexts.
    """

    CONTROLS = ("unwritten", "swapped")

    def __init__(
        self, reader: Reader, name: str, controls: bool = False, context: str | None = None
    ) -> None:
        super().__init__(require_reader(reader, f"method={name}"), name)
        self.unwritten, self.context = reader.unwritten(), context
        self.group = 2 if name == "swapped" else 1
        if controls:
            self.with_controls()

    def with_controls(self) -> list[Method[Reader]]:
        """Report the controls from this method too, so that each context is written once."""
        self.names, self.group = list(dict.fromkeys([self.name, *self.CONTROLS])), 2
        return [self]

    def answer(self, examples: Sequence[Example], room: int) -> Answers:
        if self.context:
            raise UserError("This task has its own contexts.", "Leave out method.context.")
        if len(examples) % self.group:
            raise UserError("Memories are swapped in pairs.", "Give an even number of examples.")
        unwritten: list[Memory | None] = [self.unwritten] * len(examples)
        own = unwritten if self.names == ["unwritten"] else self._write(examples)
        answers = []
        for name in self.names:
            memories = unwritten if name == "unwritten" else own
            memories = [own[i ^ 1] for i in range(len(own))] if name == "swapped" else memories
            answers.append(self._ask(memories, examples, room))
        return (dict(zip(self.names, row, strict=True)) for row in zip(*answers, strict=True))

    def language_model(self) -> LanguageModel:
        reader, memory = self.reader, self.unwritten
        if (self.name == "unwritten") == bool(self.context):
            raise UserError(
                "This evaluation has no contexts to write.",
                "Give method=mone method.context=<a text file>, or method=unwritten alone. "
                "`proteus eval hf=` scores the bare backbone.",
            )
        settings = self.reader.describe(self.prompts) | {"memory_of": reader.fingerprint}
        if self.context:
            memory = reader.write_file(self.context)
            settings["context"] = checksum({str(i): x.weights for i, x in memory.state.items()}, {})
        model, tokenizer = reader.model_with(memory), reader.tokenizer.to_transformers()
        window = window_of(reader.model.backbone)
        return LanguageModel(model, tokenizer, self.prompts, window, None, self.name, settings)

    def tokens_held(self, length: int) -> int:
        return 8 * self.reader.model.settings.segment

    def serve(self, context: str, room: int) -> Server:
        if self.name in self.CONTROLS:
            return super().serve(context, room)
        memory = self.reader.write(context)
        return lambda question: self.reader.ask(memory, question.text, room, question.prefix)

    def _write(self, examples: Sequence[Example]) -> list[Memory | None]:
        texts = [example.context for example in examples if example.context.strip()]
        # One context keeps a CPU busy, and a batch would only add padding.
        batches = [[text] for text in texts] if self.reader.device.type == "cpu" else [texts]
        written = [memory for batch in batches for memory in self.reader.write_many(batch)]
        if not all(written):
            warnings.warn("A memory overflowed. Such examples count as wrong.", stacklevel=1)
        memories = iter(written)
        return [next(memories) if each.context.strip() else self.unwritten for each in examples]

    def _ask(
        self, memories: list[Memory | None], examples: Sequence[Example], room: int
    ) -> list[str]:
        decoder = self.reader.decoder_with([memory or self.unwritten for memory in memories])
        prompts = [self.reader.require_short(self.prompts.alone(e)) for e in examples]
        return [
            decoder.shown(text, not example.chat) if memory else OVERFLOWED
            for text, example, memory in zip(
                decoder.generate(prompts, room), examples, memories, strict=True
            )
        ]


class Adapted(InContext[Reader]):
    """In context, with adapters that were trained as MoNe's are."""

    def __init__(self, reader: Reader, name: str) -> None:
        super().__init__(require_reader(reader, f"method={name}"), name)
        if reader.model.memories:
            raise UserError(
                "method=lora needs adapters that were trained in context, and this run's were not.",
                "Give a run of `mone train method=lora`.",
            )

    @property
    def decoder(self) -> Decoder:
        return self.reader.decoder_with([])

    def weights(self) -> list[Tensor]:
        return Method.weights(self)
