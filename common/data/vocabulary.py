"""Vocabularies that need no download: BPE trained on a run's corpus, and bytes with spare ids."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import tokenizers
from filelock import FileLock
from tokenizers import pre_tokenizers

from common.base.atomic import write_text, writing
from common.base.hashing import digest
from common.data.packed import PackedText
from common.data.source import Source
from common.data.tokenizer import BYTES, BYTES_END, Parts, Tokenizer
from common.errors import UserError, first_line

BPE = "bpe"
CHARACTERS = 2**24  # of each corpus


def padded_bytes(vocab_size: int) -> Tokenizer:
    """Return the bytes, and further ids that no text has, for generated tasks with many keys."""
    plain = Tokenizer(BYTES)
    plain.backend.add_special_tokens([f"<|{i}|>" for i in range(plain.vocab_size, vocab_size)])
    return Tokenizer(BYTES, Parts(plain.backend, BYTES_END))


def read_vocabulary(file: Path) -> Tokenizer:
    try:
        return Tokenizer(BPE, Parts(tokenizers.Tokenizer.from_file(str(file)), BYTES_END))
    except Exception as error:  # `tokenizers` raises a bare one
        raise UserError(
            f"{file} is missing or damaged: {first_line(error)}.", "Copy the folder again."
        ) from None


def trained_tokenizer(source: Source, vocab_size: int) -> Tokenizer:
    """Return at most `vocab_size` tokens: the bytes, the end token, and the commonest merges."""
    if not (corpora := _corpora(source)):
        raise UserError(
            "tokenizer=bpe is trained on a corpus, and this data has none.", "Use tokenizer=bytes."
        )
    name = digest([vocab_size, CHARACTERS, *(corpus.identity() for corpus in corpora)])
    file = corpora[0].cache_dir / "vocabularies" / f"{name}.json"
    with writing(file.parent, "Give another folder with data.cache_dir=."):
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):
            with suppress(UserError):
                return read_vocabulary(file)
            print(f"Training a vocabulary of {vocab_size:,} tokens", file=sys.stderr)
            backend = _train([text for c in corpora for text in _first_texts(c)], vocab_size)
            write_text(file, backend.to_str())
    return Tokenizer(BPE, Parts(backend, BYTES_END))


def _corpora(source: Source) -> list[PackedText]:
    if isinstance(source, PackedText):
        return [source]
    return [own for part in source.parts().values() if part.share for own in _corpora(part.source)]


def _first_texts(corpus: PackedText) -> Iterator[str]:
    left = CHARACTERS
    with closing(corpus.training_texts()) as texts:  # which may hold the lock of a download
        for text in texts:
            yield text[:left]
            if (left := left - len(text)) <= 0:
                return


def _train(texts: list[str], vocab_size: int) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[BYTES_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend
