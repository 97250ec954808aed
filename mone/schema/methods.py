"""The `method` keys of this package's methods."""

from common.config import methods
from common.config.fields import Location


class Plain(methods.MethodKeys, when="lora"):
    pass


class FromMemory(methods.MethodKeys, when="mone"):
    context: Location | None = None
    """A text file that the memory holds while `eval=commonsense` scores the model."""
