"""The tokenizer of a `proteus train` config. A run keeps a vocabulary that was trained for it."""

from common.base.atomic import write_text
from common.data.tokenizer import BYTES, Tokenizer
from common.data.vocabulary import BPE, padded_bytes, read_vocabulary, trained_tokenizer
from common.errors import UserError
from common.runs.folder import RunFolder
from common.runs.resuming import Parent
from common.tasks.building import build_source
from proteus.pretrained.base import base_tokenizer
from proteus.schema.training import TrainConfig, Vocabulary

VOCABULARY = "vocabulary.json"


def tokenizer_of(config: TrainConfig) -> Tokenizer:
    """Return the tokenizer to train with. A BPE vocabulary is the run's, its parent's, or new."""
    if config.hf:
        return base_tokenizer(config)
    if not (size := _size_to_train(config.tokenizer)):
        return _named(config.tokenizer)
    parent = Parent.of(config)
    for run in (RunFolder(config.out), *([parent.run] if parent else [])):
        stored = run.config().get("tokenizer") if run.record() else None
        if stored and _size_to_train(Vocabulary.parse(stored, "tokenizer.")) == size:
            return read_vocabulary(run.path / VOCABULARY)
    return trained_tokenizer(build_source(config.data), size)


def tokenizer_of_run(run: RunFolder, config: TrainConfig) -> Tokenizer:
    """Return the tokenizer that a run started with, even if its folder has moved."""
    if config.hf:
        return Tokenizer.saved_in(run.backbone)
    if _size_to_train(config.tokenizer):
        return read_vocabulary(run.path / VOCABULARY)
    return _named(config.tokenizer)


def keep_vocabulary(config: TrainConfig, tokenizer: Tokenizer) -> None:
    """Save the vocabulary in the run, so that loading it needs neither the corpus nor the cache."""
    if _size_to_train(config.tokenizer):
        write_text(RunFolder(config.out).path / VOCABULARY, tokenizer.backend.to_str())


def _size_to_train(keys: Vocabulary) -> int | None:
    """Return the size of the BPE vocabulary to train, if any. With no size, `bpe` is a folder."""
    return keys.vocab_size if keys.name == BPE else None


def _named(keys: Vocabulary) -> Tokenizer:
    name, size = keys.name, keys.vocab_size
    tokenizer = padded_bytes(size) if name == BYTES and size else Tokenizer(name)
    if size not in (None, tokenizer.vocab_size):
        raise UserError(
            f"The tokenizer {name} has {tokenizer.vocab_size:,} tokens, and not {size:,}.",
            "Give tokenizer.vocab_size=null, or train a vocabulary with tokenizer=bpe.",
        )
    return tokenizer
