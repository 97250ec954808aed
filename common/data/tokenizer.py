"""Text to tokens."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from huggingface_hub.errors import GatedRepoError
from numpy.typing import NDArray
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.errors import UserError, first_line

BYTES = "bytes"
BYTES_END = "<|endoftext|>"
# A stream is tokenized in blocks of characters, each with a margin of context on both sides.
BLOCK, MARGIN = 2**14, 2**10


class Parts(NamedTuple):
    backend: tokenizers.Tokenizer
    end_token: str
    chat_template: str | None = None


class Tokenizer:
    """`bytes`, or any Hub id or folder with a fast tokenizer.

    It adds no special tokens of its own, and their spellings inside a text stay text.
    """

    def __init__(self, name: str, made: Parts | None = None) -> None:
        self.name = name
        self.backend, self.end_token, self.chat_template = made or (
            _bytes() if name == BYTES else _pretrained(name)
        )
        self.backend.post_processor = None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self.end_id: int = self.backend.get_vocab()[self.end_token]
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1
        self.dtype = np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")
        definition = json.dumps([json.loads(self.backend.to_str()), self.end_id], sort_keys=True)
        self.fingerprint = hashlib.sha256(definition.encode()).hexdigest()

    @classmethod
    def saved_in(cls, folder: Path) -> "Tokenizer":
        """Open what `save` wrote."""
        saved = load_saved(folder)
        return cls(
            str(folder), Parts(saved.backend_tokenizer, saved.eos_token, saved.chat_template)
        )

    def encode(self, text: str) -> list[int]:
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens)

    def encode_documents(self, texts: list[str]) -> list[NDArray[Any]]:
        """Return each text's tokens, followed by the end token."""
        rows: Iterable[Any]
        if self.name == BYTES:  # the same ids as the backend's, a hundred times as fast
            rows = (np.frombuffer(text.encode(), np.uint8) for text in texts)
        else:
            # The backend takes a hundred times a text's size in memory, so long ones stream.
            long = {index for index, text in enumerate(texts) if len(text) > 64 * BLOCK}
            short = ["" if index in long else text for index, text in enumerate(texts)]
            rows = (
                np.fromiter(chain.from_iterable(self.encode_stream([texts[index]])), self.dtype)
                if index in long
                else row.ids
                for index, row in enumerate(
                    self.backend.encode_batch_fast(short, add_special_tokens=False)
                )
            )
        end = np.array([self.end_id], self.dtype)
        return [np.concatenate([np.asarray(row, self.dtype), end]) for row in rows]

    def encode_stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """Yield the tokens of the joined `pieces`, without ever holding much of the text."""
        text, done = "", 0  # the tokens of text[:done] are already out
        adds_a_space = self.backend.encode("a", add_special_tokens=False).tokens[:1] != ["a"]
        for block in (p[i : i + BLOCK] for p in pieces for i in range(0, len(p), BLOCK)):
            text += block
            if len(text) - done < BLOCK:
                continue
            ids, starts = self._encode_after(text, done)
            cut = _cut_before(text, starts, len(text) - MARGIN)
            if 0 < cut < len(ids):
                yield ids[:cut]
                kept = starts[_cut_before(text, starts, starts[cut] - MARGIN)]
                kept += adds_a_space and text[kept] == " " and kept < starts[cut]
                text, done = text[kept:], starts[cut] - kept
        yield self._encode_after(text, done)[0]

    def chat_frame(self) -> tuple[list[int], list[int]] | None:
        """Return the chat template's tokens before a user's message, and from it to the reply."""
        if self.chat_template is None:
            return None
        ours = PreTrainedTokenizerFast(
            tokenizer_object=self.backend, eos_token=self.end_token, split_special_tokens=False
        )
        framed = ours.apply_chat_template(
            [{"role": "user", "content": "\0"}],
            chat_template=self.chat_template,
            tokenize=False,
            add_generation_prompt=True,
        )
        before, after = (
            ours.encode(part, add_special_tokens=False) for part in str(framed).split("\0")
        )
        return before, after

    def _encode_after(self, text: str, done: int) -> tuple[list[int], list[int]]:
        """Return the tokens of text[done:] as they are after text[:done], and where each starts."""
        encoded = self.backend.encode(text, add_special_tokens=False)
        starts = [start for start, _ in encoded.offsets]
        first = bisect_left(starts, done)
        if done and starts[first : first + 1] != [done]:
            # A token now spans the cut, as in a very long run of one letter: lose no text.
            ids, starts = self._encode_after(text[done:], 0)
            return ids, [done + start for start in starts]
        return encoded.ids[first:], starts[first:]

    def save(self, folder: Path) -> None:
        """Write files from which `AutoTokenizer` tokenizes as training did."""
        PreTrainedTokenizerFast(
            tokenizer_object=self.backend,
            # A document follows an end token in training, so that is also how one begins.
            bos_token=self.end_token,
            eos_token=self.end_token,
            pad_token=self.end_token,
            chat_template=self.chat_template,
            padding_side="left",
            split_special_tokens=True,
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
        ).save_pretrained(folder)


def _cut_before(text: str, starts: list[int], limit: int) -> int:
    """Return a token near character `limit` to cut before: one that follows a word, if any does."""
    # A character's several tokens share one start, and `bisect_left` keeps them together.
    last = min(bisect_left(starts, limit), len(starts) - 1)
    for start in starts[last:0:-1]:
        if text[start : start + 1].isspace() and not text[start - 1].isspace():
            return bisect_left(starts, start)
    return bisect_left(starts, starts[last]) if starts else 0


def load_saved(folder: Path) -> Any:
    """Return a model folder's tokenizer, as transformers' class."""
    try:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise UserError(
            f"The tokenizer in {folder} is missing or damaged: {first_line(error)}.",
            "Copy the folder again.",
        ) from None


def _bytes() -> Parts:
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([BYTES_END])
    return Parts(backend, BYTES_END)


def _pretrained(name: str) -> Parts:
    other = "another Hub id or folder with tokenizer.name=, or use tokenizer=bytes"
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            Path(name).expanduser() if name.startswith("~") else name, trust_remote_code=False
        )
    except Exception as error:  # the loaders raise all kinds, down to a bare Exception
        if isinstance(error.__cause__, GatedRepoError):
            raise UserError(
                f"The tokenizer {name} is gated.",
                f"Accept its licence at https://huggingface.co/{name} and run `hf auth login`, "
                f"or give {other}.",
            ) from None
        raise UserError(
            f"The tokenizer {name} cannot be loaded: {first_line(error)}.",
            f"Check the name and the network. If it is gated, accept its licence at "
            f"https://huggingface.co/{name} and run `hf auth login`. Or give {other}.",
        ) from None
    end_token = tokenizer.eos_token or tokenizer.sep_token
    if not tokenizer.is_fast or end_token is None:
        raise UserError(
            f"The tokenizer {name} has no tokenizer.json, or no token that ends a document.",
            f"Give {other}.",
        )
    template = tokenizer.chat_template and tokenizer.get_chat_template()
    if template and tokenizer.bos_token:
        # `save` makes the end token the first one too, and the template means the original.
        template = f"{{%- set bos_token = {json.dumps(tokenizer.bos_token)} %}}{template}"
    return Parts(tokenizer.backend_tokenizer, str(end_token), template or None)
