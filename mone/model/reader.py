"""Write a text once, and ask about it many times."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import overload

import torch

from common.base.files import rereadable
from common.base.terminal import progress_bar
from common.config.values import Values
from common.data.documents import read_text
from common.data.tokenizer import PROMPT_FORMAT, Tokenizer
from common.errors import RunFailedError, UserError, require_text
from common.eval.decoding import Decoder, batches_of
from common.runs.results import Row
from common.tasks.prompts import Prompts
from common.tasks.questions import as_trained, require_question
from mone.model.attached import Attached
from mone.model.backbone import window_of
from mone.model.fast import FastMoNe
from mone.model.network import State
from mone.model.segments import Place
from mone.model.slots.answers import LONGEST_ANSWER, prompt_before
from mone.model.state import Memory, mapped
from mone.model.writing import Writer, finite_rows
from mone.schema.model import TINY
from mone.schema.verbs import AskConfig

QUESTIONS_AT_ONCE = 16
MOST_TOKENS_PER_CHARACTER = 4  # one for each byte


class OverflowedError(RunFailedError):
    """The fast weights have overflowed during writing."""


class Reader:
    """A trained model; `mone.load` returns one. No method changes a memory that it is given.

    Args:
        prefixes: what its training put before each question, and before each answer.
        trained_on: the `data` keys of its training.
    """

    def __init__(
        self,
        model: FastMoNe,
        prompts: Prompts,
        fingerprint: str,
        backbone: str,
        prefixes: tuple[str, str] = ("", ""),
        trained_on: Values | None = None,
    ) -> None:
        self.trained_on = trained_on or {}
        self.question_prefix, self.answer_prefix = prefixes
        self.model = model
        self.prompts = prompts
        self.tokenizer = prompts.tokenizer
        self.fingerprint = fingerprint
        self.backbone = backbone
        self.device = model.backbone.device
        self._writer = Writer(model)
        ends = model.backbone.generation_config.eos_token_id
        self.stop = {self.tokenizer.end_id, *(ends if isinstance(ends, list) else [ends])} - {None}

    def unwritten(self) -> Memory:
        """Return the memory that nothing has been written to."""
        if not self.model.memories:
            raise UserError(
                "This run is the in-context baseline, and has no memory.",
                "Give a run of method=mone, or evaluate this one with method=lora.",
            )
        state = mapped(torch.detach, self.model.unwritten())
        return Memory(state, 0, 0, self.fingerprint, self.backbone)

    def write(self, text: str, memory: Memory | None = None) -> Memory:
        """Return `memory`, or an unwritten one, with `text` written to it as new segments."""
        return self.write_tokens(self._tokens([_as_in_a_file(text)], memory), memory)

    def write_file(self, path: str | Path, memory: Memory | None = None) -> Memory:
        """Like `write`, for a text file or pipe of any size, with a progress bar."""
        with rereadable(Path(path).expanduser()) as file:
            return self._write_file(file, memory)

    def _write_file(self, path: Path, memory: Memory | None) -> Memory:
        total = characters_in(path)
        with progress_bar("Writing", total=total, unit=" characters", unit_scale=True) as progress:

            def pieces() -> Iterator[str]:
                for piece in read_text(path):
                    yield piece
                    progress.update(len(piece))

            return self.write_tokens(self._tokens(pieces(), memory), memory)

    def _tokens(self, pieces: Iterable[str], memory: Memory | None) -> Iterable[Sequence[int]]:
        """The tokenizer's start token begins a memory's first text."""
        start = [] if memory and memory.tokens else self.prompts.start
        return chain([start], self.tokenizer.encode_stream(pieces))

    def write_tokens(self, blocks: Iterable[Sequence[int]], memory: Memory | None = None) -> Memory:
        """Write a stream of tokens. How it is cut into `blocks` makes no difference."""
        memory = self.adopt(memory) if memory else self.unwritten()
        place = Place(memory.tokens, memory.segments)
        state, (length,) = self._writer.write(memory.state, [chain.from_iterable(blocks)], place)
        memory = self._after(memory, state, length)
        if not all(finite_rows(state)):
            raise OverflowedError(
                f"The memory overflowed within {memory.tokens:,} tokens, and is not kept. "
                "Train with memory.renormalize=true."
            )
        return memory

    def write_many(self, texts: Sequence[str]) -> list[Memory | None]:
        """Write each text to a memory of its own, as one batch. One that overflows gives None."""
        blank = self.unwritten()
        if not texts:
            return []
        streams = [chain.from_iterable(self._tokens([_as_in_a_file(t)], None)) for t in texts]
        with torch.no_grad():
            state, lengths = self._writer.write(self.model.unwritten(len(texts)), streams)
        rows = (mapped(itemgetter(slice(row, row + 1)), state) for row in range(len(texts)))
        return [
            self._after(blank, own, length) if is_finite else None
            for own, length, is_finite in zip(rows, lengths, finite_rows(state), strict=True)
        ]

    def _after(self, memory: Memory, state: State, length: int) -> Memory:
        if (slots := self.model.slots) and state[self.model.layers[0]].runs > slots.settings.slots:
            warnings.warn(
                f"The memory is full, and keeps only the last {slots.capacity:,} tokens. Split "
                "the text among several memories, or train with more memory.slots.",
                stacklevel=1,
            )
        segments = memory.segments + math.ceil(length / self.model.settings.segment)
        return Memory(state, memory.tokens + length, segments, self.fingerprint, self.backbone)

    @overload
    def ask(
        self, memory: Memory, question: str, max_new_tokens: int = 64, prefix: str = ""
    ) -> str: ...

    @overload
    def ask(
        self, memory: Memory, question: list[str], max_new_tokens: int = 64, prefix: str = ""
    ) -> list[str]: ...

    def ask(
        self, memory: Memory, question: str | list[str], max_new_tokens: int = 64, prefix: str = ""
    ) -> str | list[str]:
        """Return the greedy answer that continues `prefix`, or a list for a list of questions.

        By default, an answer starts as it did after such a question in training.
        """
        if isinstance(question, str):
            return self.ask(memory, [question], max_new_tokens, prefix)[0]
        return list(self.answers(memory, list(question), max_new_tokens, prefix))

    def answers(
        self, memory: Memory, questions: Sequence[str], max_new_tokens: int = 64, prefix: str = ""
    ) -> Iterator[str]:
        """Like `ask`, but yield each answer as soon as its batch is done."""
        # A bad question is found before the long work. Only a long one can exceed the window.
        surely_short = window_of(self.model.backbone) // MOST_TOKENS_PER_CHARACTER
        for question in map(require_question, questions):
            if len(question) > surely_short:
                self.prompt(question, prefix)
        for first in range(0, len(questions), QUESTIONS_AT_ONCE):
            count = len(batch := questions[first : first + QUESTIONS_AT_ONCE])
            yield from self.ask_many([memory] * count, batch, max_new_tokens, [prefix] * count)

    def ask_many(
        self,
        memories: Sequence[Memory],
        questions: Sequence[str],
        max_new_tokens: int = 64,
        prefixes: Sequence[str] | None = None,
    ) -> list[str]:
        """Put each question to its memory, in batches of similar length."""
        AskConfig.check_values("", max_new_tokens=max_new_tokens)
        AskConfig.check_limits({"max_new_tokens": max_new_tokens})
        if not questions:
            return []
        prefixes = prefixes or [""] * len(questions)
        prompts = [self.prompt(q, p) for q, p, _ in zip(questions, prefixes, memories, strict=True)]
        answers: dict[int, str] = {}
        for rows in batches_of(self.model.backbone, prompts):
            decoder = self.decoder_with([memories[row] for row in rows])
            texts = decoder.generate([prompts[row] for row in rows], max_new_tokens)
            answers.update(zip(rows, texts, strict=True))
        return [answers[row].strip() for row in range(len(prompts))]

    def model_with(self, memory: Memory) -> Attached:
        """Return a model of transformers that reads `memory`. It shares this one's weights."""
        model = self._attached([memory])
        model.generation_config.eos_token_id = sorted(self.stop)
        model.generation_config.pad_token_id = self.tokenizer.end_id
        return model

    def decoder_with(self, memories: Sequence[Memory]) -> Decoder:
        """Return the model with a memory for each row of a batch, or with its adapters alone."""
        return Decoder(self._attached(memories), self.prompts, self.stop, strips=True)

    @property
    def decoder(self) -> Decoder:
        """The backbone by itself."""
        plain = Attached(self.model, adapted=False)
        return Decoder(plain, self._own_prompts, self.stop, strips=True)

    def describe(self, prompts: Prompts) -> Row:
        """Return what its answers to `prompts` depend on."""
        precision = {"precision": "bf16-mixed"} if torch.is_autocast_enabled("cpu") else {}
        return {"model": self.fingerprint} | precision

    @cached_property
    def _own_prompts(self) -> Prompts:
        """The backbone's own prompt format, whichever format the memory was trained on."""
        if self.tokenizer.prompt_format == PROMPT_FORMAT or self.backbone == TINY:
            return self.prompts
        start = Tokenizer.of_model(self.model.backbone.name_or_path).start
        return Prompts(self.tokenizer, self.prompts.frame is not None, start)

    def _attached(self, memories: Sequence[Memory]) -> Attached:
        model = self.model
        if not memories:
            return Attached(model)
        if all(memory is memories[0] for memory in memories):  # one state serves a whole batch
            memories = memories[:1]
        states = [self._require_ours(memory, "The memory").state for memory in memories]
        state = states[0] if len(states) == 1 else mapped(lambda *rows: torch.cat(rows), *states)
        written = torch.tensor([[memory.tokens] for memory in memories], device=self.device)
        first = 0 if model.settings.local_positions else written
        return Attached(model, state, first=first)

    def load_memory(self, path: str | Path) -> Memory:
        return self.adopt(Memory.open(path), str(path))

    def adopt(self, memory: Memory, what: str = "The memory") -> Memory:
        """Return `memory` on this model's device, unless another model wrote it."""
        self._require_ours(memory, what)
        state = mapped(lambda _, x: x.to(self.device), self.model.unwritten(), memory.state)
        return replace(memory, state=state)

    def prompt(self, question: str, prefix: str = "") -> list[int]:
        """Return a question's tokens, in the wording of the model's training."""
        prefixes = self.question_prefix, self.answer_prefix
        asked = as_trained(question, prefix, prefixes, self.trained_on)
        return self.require_answerable(self.prompts.question(asked.text, asked.prefix))

    def require_answerable(self, prompt: list[int]) -> list[int]:
        """Return a question's tokens, unless they would be answered without the memory."""
        slots = self.model.slots
        if slots and not prompt_before(slots, prompt, len(prompt) - 1):
            marker = self.tokenizer.decode(slots.lexicon.marker())
            raise UserError(
                f"This model's slots answer in at most {LONGEST_ANSWER} tokens after {marker!r}, "
                "and this question does not end so.",
                "Ask in the wording of its training, as eval=qa does, or use another model.",
            )
        return self.require_short(prompt)

    def require_short(self, prompt: list[int]) -> list[int]:
        """Return a question's tokens, unless they exceed the backbone's window."""
        if len(prompt) > (window := window_of(self.model.backbone)):
            raise UserError(
                f"The question has {len(prompt):,} tokens; the backbone's window is {window:,}.",
                "Write long text to the memory, and keep the question short.",
            )
        return prompt

    def _require_ours(self, memory: Memory, what: str) -> Memory:
        if memory.model != self.fingerprint:
            raise UserError(
                f"{what} was written by another model ({memory.backbone}, {memory.model[:12]}) "
                f"than this one ({self.backbone}, {self.fingerprint[:12]}).",
                "Use the run that wrote it, or write the text again.",
            )
        return memory


def characters_in(path: Path) -> int:
    """Return a text file's length. Reading it finds invalid text before the slow work starts."""
    total, blank = 0, True
    for piece in read_text(path):
        total, blank = total + len(piece), blank and piece.isspace()
    if blank:
        raise UserError(f"The context {path} is empty.", "Give a file that holds text.")
    return total


def _as_in_a_file(text: str) -> str:
    """The same text gives the same memory from a string as from a file."""
    if not text.strip():
        raise UserError("The context is empty.", "Give some text.")
    return re.sub(r"\r\n?", "\n", require_text("context", text.removeprefix("\ufeff")))
