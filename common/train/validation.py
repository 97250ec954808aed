"""A hash of what a validation loss is measured on, so that reports compare only like with like."""

import hashlib

import numpy as np

from common.base.loss import IGNORED
from common.data.source import Part, Source
from common.data.tokenizer import Tokenizer


def validation_fingerprint(source: Source, tokenizer: Tokenizer) -> str:
    """Hash the scored tokens of each part of a prepared source, and the part's weight."""
    hashed = hashlib.sha256(tokenizer.fingerprint.encode())
    for part, share in source.parts().values() or [Part(source, 1.0)]:
        hashed.update(f"{share:.9f}".encode())
        for index in range(part.validation_samples):
            targets = np.asarray(part.validation_sample(index).targets, np.int64)
            hashed.update(targets[targets != IGNORED].tobytes())
    return hashed.hexdigest()[:32]
