"""The `method` keys."""

from typing import Annotated, Literal

from pydantic import Field

from common.config.fields import Advice, Count, ImportPath, Location, Name, Some, Text
from common.config.section import Section


class MethodKeys(Section):
    chosen_by = "_target_"
    is_open = True

    target: ImportPath = Field(alias="_target_")
    """What answers the questions. `method=` sets it, and it can be your own."""
    name: Annotated[Name, Field(pattern=r"^[\w.-]{1,64}$"), Advice("Give a plain word.")]
    """The label of the method's results, as a single word."""


class Plain(MethodKeys, when=("icl", "echo")):
    pass


class FromChunks(MethodKeys):
    chunk: Count = 128
    """The chunk size, in tokens of the model that answers."""
    k: Some[Count] = Field(default=[1, 4, 8])
    """The numbers of chunks to retrieve. Each is reported separately, as in `rag@4`."""


class Bm25(FromChunks, when="bm25"):
    pass


class Rag(FromChunks, when="rag"):
    encoder: Location = "BAAI/bge-large-en-v1.5"
    """The retrieval encoder's Hub id or folder."""
    pooling: Literal["cls", "mean"] | None = None
    """The encoder's pooling. Null uses [its own](evaluation.md#retrieval)."""
    query_prefix: Text | None = None
    """The text placed before a question for the encoder. Null uses its own."""
    passage_prefix: Text | None = None
    """The text placed before a chunk for the encoder. Null uses its own."""
