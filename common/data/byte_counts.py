"""The bytes of text that each token stands for."""

import re
from functools import cache

import numpy as np
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.data.tokenizer import Tokenizer

UNDECODED = "\ufffd"
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


class ByteCounter:
    """Counts bytes per token, as decoding a slice would lose split characters and a first space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.word = tokenizer, tokenizer.encode("a")
        self._text, self.bytes_of = cache(self._text_after_a_word), cache(self._bytes_of)
        self.adds_a_space = "".join(map(self._text, self.word)).startswith(" ")

    def __call__(self, tokens: NDArray[np.integer]) -> NDArray[np.int64]:
        """Return the bytes [T] of `tokens` [T], which begin a document. Special ones have none."""
        distinct, places = np.unique(tokens, return_inverse=True)
        counts = np.array([len(self.bytes_of(t)) for t in distinct.tolist()], np.int64)[places]
        if self.adds_a_space:  # SentencePiece puts one before each document
            for first in [0, *np.flatnonzero(tokens[:-1] == self.tokenizer.end_id) + 1]:
                counts[first] -= self._text(int(tokens[first])).startswith(" ")
        return counts

    def _bytes_of(self, token: int) -> bytes:
        text, piece = self._text(token), self.tokenizer.backend.id_to_token(token) or ""
        if UNDECODED not in text or UNDECODED in piece:
            return text.encode()
        # Part of a character: SentencePiece names one byte; byte-level BPE has a letter for each.
        if re.fullmatch(r"<0x\w\w>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(BYTE_OF_LETTER.get(letter, 0) for letter in piece)

    def _text_after_a_word(self, token: int) -> str:
        decode = self.tokenizer.decode
        alone, text = decode([token]), decode([*self.word, token])
        # With byte fallback, an invalid byte also garbles the decoded word before it.
        return alone if alone == UNDECODED else text.removeprefix(decode(self.word))
