"""Answering from a MoNe run's memory, that memory's controls, and the choice of a method."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

from common.base.checksums import checksum
from common.base.rotary import depends_on_length
from common.errors import UserError
from common.eval.command import build_method
from common.eval.decoding import batches_of
from common.eval.language_model import LanguageModel
from common.eval.method import OVERFLOWED, Answers, InContext, Method, Server
from common.runs.results import Row
from common.tasks.example import Example
from mone import baselines
from mone.baselines import bytes_of, require_reader
from mone.model.backbone import window_of
from mone.model.reader import OverflowedError, Reader
from mone.model.state import Memory
from mone.schema.methods import Answering

Texts = tuple[str, ...]  # of one memory, which gets them one after another
SPARE_MEMORIES = 4  # `swapped` comes back to the same few of the shared documents
CPU_TOKENS = 512  # in a step, they keep a CPU busy, and a larger batch would only add padding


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
        self._recent: dict[Texts, Memory | None] = {}  # the last one used comes last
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
        own = [example.texts or (example.context,) for example in examples]
        of_controls: dict[str, list[Texts]] = {
            "unwritten": [("",)] * len(examples),
            "swapped": [(other,) for other in others],
        }
        contexts = [of_controls.get(name, own) for name in self.names]
        memories = self._write(chain(*contexts), any(e.is_shared for e in examples))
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
            settings["context"] = checksum({str(i): x[0] for i, x in memory.state.items()}, {})
        model, tokenizer = reader.model_with(memory), reader.tokenizer.to_transformers()
        window = window_of(reader.model.backbone)
        return LanguageModel(
            model, tokenizer, self.prompts, window, method=self.name, settings=settings
        )

    def state_bytes(self, example: Example, tokens: int) -> int | None:
        return bytes_of(self.unwritten.state)

    def tokens_held(self, length: int) -> int:
        return 8 * self.reader.model.settings.segment

    def serve(self, context: str, max_new_tokens: int) -> Server:
        if self.name in self.CONTROLS:
            return super().serve(context, max_new_tokens)
        memory = self.reader.write(context)
        return lambda question: self.reader.ask(
            memory, question.text, max_new_tokens, question.prefix
        )

    def _write(self, contexts: Iterable[Texts], are_shared: bool) -> dict[Texts, Memory | None]:
        """Return each context's memory, or None if it overflows."""
        wanted, reader = dict.fromkeys(contexts), self.reader
        written = {texts: self._recent[texts] for texts in wanted if texts in self._recent}
        written |= {texts: self.unwritten for texts in wanted if not texts[0].strip()}
        spare = [item for item in self._recent.items() if item[0] not in wanted]
        self._recent = dict(spare[-SPARE_MEMORIES:] if are_shared and self.swaps else [])
        del spare
        new = [texts for texts in wanted if texts not in written]
        for batch in self._batches(new):
            memories = reader.write_many([texts[0] for texts in batch])
            written.update(zip(batch, map(self._with_later, memories, batch), strict=True))
        if not all(written.values()):
            warnings.warn("A memory overflowed. Such examples count as wrong.", stacklevel=1)
        # A batch may end between two examples that share or swap their contexts.
        if are_shared or self.swaps:
            self._recent |= written
        return written

    def _batches(self, contexts: list[Texts]) -> list[list[Texts]]:
        """Return the contexts that are written together."""
        model = self.reader.model
        if depends_on_length(model.backbone.config):
            size = 1
        elif self.reader.device.type == "cpu":
            size = max(1, CPU_TOKENS // model.settings.segment)
        else:
            return [contexts]
        ordered = sorted(contexts, key=lambda texts: len(texts[0]))
        return [ordered[first : first + size] for first in range(0, len(ordered), size)]

    def _with_later(self, memory: Memory | None, texts: Texts) -> Memory | None:
        """Add all but the first of the texts, each as a further `mone write` would."""
        with suppress(OverflowedError):
            for text in texts[1:]:
                memory = memory and self.reader.write(text, memory)
            return memory
        return None

    def _prompt(self, example: Example) -> list[int]:
        """Slots follow no instructions, so they get a benchmark's question without them."""
        if self.reader.model.slots and example.query:
            return self.reader.prompt(example.query)
        return self.reader.require_answerable(self.prompts.alone(example))

    def _ask(
        self, memories: list[Memory | None], examples: Sequence[Example], max_new_tokens: int
    ) -> list[str]:
        prompts = [self._prompt(example) for example in examples]
        answers = [OVERFLOWED] * len(examples)
        for rows in batches_of(self.reader.model.backbone, prompts):
            decoder = self.reader.decoder_with([memories[row] or self.unwritten for row in rows])
            texts = decoder.generate([prompts[row] for row in rows], max_new_tokens)
            for row, text in zip(rows, texts, strict=True):
                if memories[row]:
                    answers[row] = decoder.shown(text, not examples[row].chat)
        return answers


METHODS: dict[str, type] = {
    "mone": FromMemory,
    "icl": baselines.Cached,
    "lora": baselines.Adapted,
    "streaming": baselines.Streaming,
    "keydiff": baselines.KeyDiff,
}
ADAPTED: dict[str, type] = {
    "icl": baselines.Adapted,
    "rag": baselines.AdaptedRetrieval,
    "bm25": baselines.AdaptedBm25,
    "streaming": baselines.AdaptedStreaming,
    "keydiff": baselines.AdaptedKeyDiff,
}


def open_method(keys: Answering, reader: Reader) -> Method:
    """With `adapters`, its name ends in `-lora`, and `icl` is `lora`."""
    if not keys.adapters or keys.method.target == "lora":
        method = build_method(keys.method, reader, "", **METHODS)
    elif keys.method.target in ADAPTED:
        method = build_method(keys.method, reader, "lora", **ADAPTED)
    else:
        raise UserError(
            f"method={keys.method.name} does not take adapters=true.",
            f"Leave it out, or choose one of {', '.join(ADAPTED)}.",
        )
    if isinstance(method, InContext):
        method.chat = keys.chat
    return method
