"""Text to tokens."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from copy import copy
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import tokenizers
from huggingface_hub.errors import GatedRepoError
from jinja2 import TemplateError
from numpy.typing import ArrayLike, NDArray
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.base.files import require_format
from common.base.pretrained import load_tokenizer
from common.data.rules import PROMPT_FORMAT, DataRules
from common.errors import UserError, first_line
from common.runs import upgrade

BYTES = "bytes"
BYTES_END = "<|endoftext|>"
# A stream is tokenized in blocks of characters, each with a margin of context on both sides.
BLOCK, MARGIN = 2**14, 2**10


class Parts(NamedTuple):
    backend: tokenizers.Tokenizer
    end_token: str
    chat_template: str | None = None
    start: tuple[int, ...] = ()


class Tokenizer:
    """`bytes`, or any Hub id or folder with a fast tokenizer.

    `encode` adds no special tokens, and their spellings inside a text stay text.

    Attributes:
        start: what its model expects before a text, such as Llama's `<s>`. A model that is trained
            here from scratch expects nothing, so only `of_model` and `saved_in` set it.
        prompt_format: how its model's prompts become tokens; see `common.tasks.prompts`.
    """

    def __init__(self, name: str, made: Parts | None = None) -> None:
        self.name, self.prompt_format = name, PROMPT_FORMAT
        self.backend, self.end_token, self.chat_template, start = made or (
            _bytes() if name == BYTES else _pretrained(name)._replace(start=())
        )
        self.start = list(start)
        self.backend.post_processor = None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        vocabulary = self.backend.get_vocab()
        self.end_id: int = vocabulary[self.end_token]
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.dtype = np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")
        self.fingerprint = _fingerprint(self.backend.to_str(), self.end_id)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.backend.encode_special_tokens = True  # which a copy of the backend loses

    @classmethod
    def of_model(cls, name: str) -> "Tokenizer":
        """Return the tokenizer of a pretrained model, with its start token."""
        return cls(name, _pretrained(name))

    @classmethod
    def saved_in(cls, folder: Path) -> "Tokenizer":
        """Open what `save` wrote."""
        saved = load_saved(folder)
        parts = Parts(saved.backend_tokenizer, saved.eos_token, saved.chat_template, _start(saved))
        opened = cls(str(folder), parts)
        opened.prompt_format = upgrade.tokenizer_config(saved.init_kwargs)["prompt_format"]
        require_format(folder / "tokenizer_config.json", opened.prompt_format, PROMPT_FORMAT)
        written, found = saved.init_kwargs.get("written_template"), saved.chat_template or ""
        if written and written.startswith(found) and written[len(found) :].strip():
            raise UserError(
                f"{folder / 'chat_template.jinja'} is missing or cut short.",
                "Copy the folder again.",
            )
        return opened

    def for_data_version(self, version: int) -> "Tokenizer":
        """Return the tokenizer with the prompt format of a run of that `data_version`."""
        if (prompt_format := DataRules.of(version).prompt_format) == PROMPT_FORMAT:
            return self
        piecewise = copy(self)
        piecewise.prompt_format, piecewise.start = prompt_format, []
        return piecewise

    def encode(self, text: str) -> list[int]:
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_continuation(self, text: str) -> list[int]:
        """Return the tokens of `text` after a word, where SentencePiece adds no space to it."""
        return self._encode_after(f"a{text}", 1)[0]

    def encode_chat(self, message: str, reply: str = "") -> list[int]:
        """Return the tokens of a user's message in the chat template, and of the reply's start.

        They are tokenized as one text, since a token may span two parts.
        """
        assert self.chat_template is not None
        try:
            tokens = self._for_transformers.apply_chat_template(
                [{"role": "user", "content": message}],
                # Jinja drops a template's last newline.
                chat_template=self.chat_template.removesuffix("\n") + "{{ start_of_reply }}",
                start_of_reply=reply,
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                return_dict=False,
            )
        except (TemplateError, ValueError) as error:
            raise UserError(
                f"The chat template of {self.name} fails: {first_line(error)}.",
                "Disable it with chat=false, or with data.chat=false in training.",
            ) from None
        return cast(list[int], tokens)

    def token_starts(self, text: str) -> list[int]:
        """Return the character at which each token of `text` starts."""
        return self._encode_after(text, 0)[1]

    def decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens)

    def encode_documents(self, texts: list[str]) -> list[NDArray[np.integer]]:
        """Return each text's tokens, followed by the end token."""
        rows: Iterable[ArrayLike]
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
        ours = self._for_transformers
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
        """Write files from which `AutoTokenizer` tokenizes as the model expects."""
        # The copy tells a template that was cut short from one that was edited.
        notes = {"written_template": self.chat_template} if self.chat_template else {}
        self.to_transformers(prompt_format=self.prompt_format, **notes).save_pretrained(folder)

    @cached_property
    def _for_transformers(self) -> PreTrainedTokenizerFast:
        return self.to_transformers()

    def to_transformers(self, **notes: object) -> PreTrainedTokenizerFast:
        return PreTrainedTokenizerFast(
            tokenizer_object=self.backend,
            # A document follows an end token in training, so that is also how one begins.
            bos_token=self.backend.id_to_token(self.start[0]) if self.start else self.end_token,
            add_bos_token=bool(self.start),
            eos_token=self.end_token,
            pad_token=self.end_token,
            chat_template=self.chat_template,
            padding_side="left",
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
            **notes,
        )


def _cut_before(text: str, starts: list[int], limit: int) -> int:
    """Return a token near character `limit` to cut before: one that follows a word, if any does."""
    # A character's several tokens share one start, and `bisect_left` keeps them together.
    last = min(bisect_left(starts, limit), len(starts) - 1)
    for start in starts[last:0:-1]:
        if text[start : start + 1].isspace() and not text[start - 1].isspace():
            return bisect_left(starts, start)
    return bisect_left(starts, starts[last]) if starts else 0


def load_saved(folder: Path) -> PreTrainedTokenizerFast:
    """Return a model folder's tokenizer, as transformers' class."""
    try:
        # Whatever the file says, a chat template's special tokens must stay tokens.
        saved = PreTrainedTokenizerFast.from_pretrained(folder, split_special_tokens=False)
        if "\0" in (saved.chat_template or ""):  # Jinja would take zeroed bytes for text
            raise ValueError("its chat template has NUL characters")
        return saved
    except Exception as error:  # `tokenizers` raises a bare Exception
        raise UserError(
            f"The tokenizer in {folder} is missing or damaged: {first_line(error)}.",
            "Copy the folder again.",
        ) from None


@lru_cache(maxsize=4)  # a command opens one tokenizer several times, and this takes 0.2 s
def _fingerprint(definition: str, end_id: int) -> str:
    ordered = json.dumps([json.loads(definition), end_id], sort_keys=True)
    return hashlib.sha256(ordered.encode()).hexdigest()


def _start(tokenizer: PreTrainedTokenizerFast) -> tuple[int, ...]:
    """Return the start token, if transformers' `tokenizer` puts one before a text."""
    first = tokenizer("a")["input_ids"][:1]
    return tuple(first) if first == [tokenizer.bos_token_id] else ()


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
        tokenizer = load_tokenizer(name)
    except Exception as error:  # the loaders raise all kinds, down to a bare Exception
        if any(isinstance(cause, GatedRepoError) for cause in (error, error.__cause__)):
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
    for role, token in tokenizer.special_tokens_map.items():
        if template and role in template:
            # `save` keeps only some of the roles, and the template means the original tokens.
            template = f"{{%- set {role} = {json.dumps(token)} %}}\n{template}"
    return Parts(tokenizer.backend_tokenizer, str(end_token), template or None, _start(tokenizer))
