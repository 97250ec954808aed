"""MoNe (arXiv 2608.17616): a frozen model that writes a context once, and answers without it."""

from common.versions import missing_attribute, transformers_fault
from mone import ops

__all__ = ["ops"]

# The ops need torch alone.
if transformers_fault() is None:
    from mone.loading import load
    from mone.reader import Reader
    from mone.state import Memory

    __all__ += ["Memory", "Reader", "load"]
else:

    def __getattr__(name: str) -> object:
        models = ["Memory", "Reader", "load"]
        raise missing_attribute(__name__, name, models)
