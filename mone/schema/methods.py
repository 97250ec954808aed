"""The `method` keys of this package's methods."""

from typing import Annotated

from pydantic import Field

from common.config import methods
from common.config.fields import Count, Length, Location
from common.config.section import Section


class Plain(methods.MethodKeys, when="lora"):
    pass


class FromMemory(methods.MethodKeys, when="mone"):
    context: Location | None = None
    """A text file that the memory holds while `eval=commonsense` scores the model."""


class Evicting(methods.MethodKeys, when=("streaming", "keydiff")):
    bytes: Annotated[Count, Field(le=2**60)] | None = None
    """The size of the [evicted KV cache](evaluation.md#evicted-caches). Null uses the size of the
    memory that the run's `memory` keys describe."""
    factor: Annotated[float, Field(gt=0, le=2**30)] = 1.0
    """A multiplier of that size."""
    block: Length = 128
    """The number of tokens that are read between two evictions."""


class Answering(Section):
    """The keys that choose a method, and the model that it answers with."""

    method: methods.MethodKeys
    adapters: bool = False
    """Whether `icl`, `rag`, `bm25`, `streaming` and `keydiff` answer with the adapters of a
    `mone train method=lora` run, instead of the plain backbone."""
    chat: bool = True
    """Whether the plain backbone gets its chat template, if it has one. The trained methods always
    get the prompts of their training."""
