"""The `method` keys of this package's methods."""

from common.config import methods

_NAMES = ("FromMemory", "Adapted", "InContext", "Echo")


class Plain(methods.MethodKeys, when=tuple(f"mone.methods.{name}" for name in _NAMES)):
    pass


class Rag(methods.Rag, when="mone.methods.Retrieval"):
    """Under the name that the first release stored."""
