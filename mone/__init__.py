"""MoNe (arXiv 2608.17616): a frozen model that writes a context once, and answers without it."""

from importlib.util import find_spec

from mone import ops

__all__ = ["ops"]

# The ops need torch alone.
if find_spec("transformers") is not None:
    from mone.loading import load
    from mone.reader import Reader
    from mone.state import Memory

    __all__ += ["Memory", "Reader", "load"]
