"""The `method` keys of this package's methods."""

from common.config import methods
from common.config.fields import Location

_NAMES = ("Adapted", "InContext", "Echo")


class Plain(methods.MethodKeys, when=tuple(f"mone.methods.{name}" for name in _NAMES)):
    pass


class FromMemory(methods.MethodKeys, when="mone.methods.FromMemory"):
    context: Location | None = None
    """A text file that the memory holds while `eval=commonsense` scores the model."""


class Rag(methods.Rag, when="mone.methods.Retrieval"):
    """The same keys, under the class name that release 0.1 stored."""
