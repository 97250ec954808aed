"""A hash that, unlike Python's, is the same in every process. Stored data depends on it."""

import hashlib


def stable_hash(text: str) -> int:
    """Return 64 bits."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")
