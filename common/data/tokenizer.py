"""Text to tokens, for training data."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from huggingface_hub.errors import GatedRepoError
from numpy.typing import NDArray
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.errors import UserError, first_line

BYTES = "bytes"
BYTES_END = "<|endoftext|>"


class Tokenizer:
    """`bytes`, or any Hub id or folder with a fast tokenizer.

    It adds no special tokens of its own, and their spellings inside a text stay text.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.backend, self.end_token = _bytes() if name == BYTES else _pretrained(name)
        self.backend.post_processor = None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self.end_id: int = self.backend.get_vocab()[self.end_token]
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1
        self.dtype = np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")
        definition = json.dumps([json.loads(self.backend.to_str()), self.end_id], sort_keys=True)
        self.fingerprint = hashlib.sha256(definition.encode()).hexdigest()

    def encode_documents(self, texts: list[str]) -> list[NDArray[Any]]:
        """Return each text's tokens, followed by the end token."""
        rows: list[Any]
        if self.name == BYTES:  # the same ids as the backend's, a hundred times as fast
            rows = [np.frombuffer(text.encode(), np.uint8) for text in texts]
        else:
            rows = [
                row.ids for row in self.backend.encode_batch_fast(texts, add_special_tokens=False)
            ]
        end = np.array([self.end_id], self.dtype)
        return [np.concatenate([np.asarray(row, self.dtype), end]) for row in rows]

    def save(self, folder: Path) -> None:
        """Write files from which `AutoTokenizer` tokenizes as training did."""
        PreTrainedTokenizerFast(
            tokenizer_object=self.backend,
            # A document follows an end token in training, so that is also how one begins.
            bos_token=self.end_token,
            eos_token=self.end_token,
            pad_token=self.end_token,
            padding_side="left",
            split_special_tokens=True,
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
        ).save_pretrained(folder)


def _bytes() -> tuple[tokenizers.Tokenizer, str]:
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([BYTES_END])
    return backend, BYTES_END


def _pretrained(name: str) -> tuple[tokenizers.Tokenizer, str]:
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
    return tokenizer.backend_tokenizer, str(end_token)
