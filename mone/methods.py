"""The methods that need a MoNe run: its memory, that memory's controls, and its adapters."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import chain

from torch import Tensor

from common.base.checksums import checksum
from common.base.rotary import depends_on_length
from common.errors import UserError
from common.eval.decoding import Decoder, batches_of
from common.eval.language_model import LanguageModel
from common.eval.method import OVERFLOWED, Answers, InContext, Method, Server, TextModel
from common.runs.results import Row
from common.tasks.example import Example
from mone.model.backbone import window_of
from mone.model.reader import Reader
from mone.model.state import Memory


def require_reader(model: TextModel, what: str) -> Reader:
    if not isinstance(model, Reader):
        raise UserError(f"{what} needs a run of `mone train`.", "Give one to `mone eval`.")
    return model


class FromMemory(Method[Reader]):
    """MoNe. `unwritten` answers from the initial memory, and `swapped` from another context.

    Those two controls must score at chance, or else answers are leaking or can be guessed.

    Args:
        context: a text file, which the memory holds in an evaluation that has no contexts.
    """

    CONTROLS = ("unwritten", "swapped")

    def __init__(self, reader: Reader, name: str, context: str | None = None) -> None:
        super().__init__(require_reader(reader, f"method={name}"), name)
        self.unwritten, self.context = reader.unwritten(), context
        self._last_batch: dict[str, Memory | None] = {}  # memories by their context
        self.swaps = name == "swapped"

    def with_controls(self) -> list[Method[Reader]]:
        """Report the controls from this method too, so that each context is written once."""
        self.names, self.swaps = list(dict.fromkeys([self.name, *self.CONTROLS])), True
        return [self]

    def answer(self, examples: Sequence[Example], max_new_tokens: int) -> Answers:
        if self.swaps:
            raise UserError("`swapped` needs other contexts.", "Give them to `answer_swapped`.")
        return self.answer_swapped(examples, [], max_new_tokens)

    def answer_swapped(
        self, examples: Sequence[Example], others: Sequence[str], max_new_tokens: int
    ) -> Answers:
        if self.context:
            raise UserError("This task has its own contexts.", "Leave out method.context.")
        own = [example.context for example in examples]
        of_controls = {"unwritten": [""] * len(examples), "swapped": list(others)}
        contexts = [of_controls.get(name, own) for name in self.names]
        memories = self._write(chain(*contexts))
        answers = [
            self._ask([memories[c] for c in each], examples, max_new_tokens) for each in contexts
        ]
        return (dict(zip(self.names, row, strict=True)) for row in zip(*answers, strict=True))

    def describe(self) -> Row:
        """The option `context` is only for `language_model`."""
        return {key: value for key, value in super().describe().items() if key != "context"}

    def language_model(self) -> LanguageModel:
        reader, memory = self.reader, self.unwritten
        if (self.name == "unwritten") == bool(self.context):
            raise UserError(
                "This evaluation has no contexts to write.",
                "Give method=mone method.context=<a text file>, or method=unwritten alone. "
                "method=icl scores the bare backbone.",
            )
        settings = self.reader.describe(self.prompts) | {"memory_of": reader.fingerprint}
        if self.context:
            memory = reader.write_file(self.context)
            settings["context"] = checksum({str(i): x.weights for i, x in memory.state.items()}, {})
        model, tokenizer = reader.model_with(memory), reader.tokenizer.to_transformers()
        window = window_of(reader.model.backbone)
        return LanguageModel(
            model, tokenizer, self.prompts, window, method=self.name, settings=settings
        )

    def tokens_held(self, length: int) -> int:
        return 8 * self.reader.model.settings.segment

    def serve(self, context: str, max_new_tokens: int) -> Server:
        if self.name in self.CONTROLS:
            return super().serve(context, max_new_tokens)
        memory = self.reader.write(context)
        return lambda question: self.reader.ask(
            memory, question.text, max_new_tokens, question.prefix
        )

    def _write(self, contexts: Iterable[str]) -> dict[str, Memory | None]:
        """Return each context's memory, or None if it overflows."""
        wanted, reader = dict.fromkeys(contexts), self.reader
        written = {text: self._last_batch[text] for text in wanted if text in self._last_batch}
        written |= {text: self.unwritten for text in wanted if not text.strip()}
        # A batch may end between two examples that swap their contexts.
        self._last_batch = written if self.swaps else {}
        texts = [text for text in wanted if text not in written]
        # One context keeps a CPU busy, and a batch would only add padding.
        alone = reader.device.type == "cpu" or depends_on_length(reader.model.backbone.config)
        for batch in [[text] for text in texts] if alone else [texts]:
            written.update(zip(batch, reader.write_many(batch), strict=True))
        if not all(written.values()):
            warnings.warn("A memory overflowed. Such examples count as wrong.", stacklevel=1)
        return written

    def _ask(
        self, memories: list[Memory | None], examples: Sequence[Example], max_new_tokens: int
    ) -> list[str]:
        prompts = [self.reader.require_short(self.prompts.alone(e)) for e in examples]
        answers = [OVERFLOWED] * len(examples)
        for rows in batches_of(self.reader.model.backbone, prompts):
            decoder = self.reader.decoder_with([memories[row] or self.unwritten for row in rows])
            texts = decoder.generate([prompts[row] for row in rows], max_new_tokens)
            for row, text in zip(rows, texts, strict=True):
                if memories[row]:
                    answers[row] = decoder.shown(text, not examples[row].chat)
        return answers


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
