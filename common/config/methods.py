"""The `method` keys."""

from typing import Annotated, Literal

from pydantic import Field

from common.config.fields import Advice, Count, ImportPath, Location, Name, Some, Text
from common.config.section import Section


class MethodKeys(Section):
    chosen_by = "_target_"
    is_open = True

    target: ImportPath = Field(alias="_target_")
    """The `Method` class that answers the questions. `method=` sets it, and it can be your own."""
    name: Annotated[Name, Field(pattern=r"^[\w.-]{1,64}$"), Advice("Give a plain word.")]
    """The label of the method's results, as a single word."""

    @staticmethod
    def in_context() -> "MethodKeys":
        return MethodKeys.parse({"_target_": Plain.chosen_for[0], "name": "icl"})


class Plain(MethodKeys, when=("common.eval.method.InContext", "common.eval.method.Echo")):
    pass


class Rag(MethodKeys, when="common.eval.retrieval.Retrieval"):
    encoder: Location
    """The retrieval encoder's Hub id or folder."""
    pooling: Literal["cls", "mean"]
    """The pooling that the encoder was trained with."""
    query_prefix: Text
    """The text that the encoder expects before a question."""
    passage_prefix: Text
    """The text that the encoder expects before a chunk."""
    chunk: Count
    """The chunk size, in tokens of the model that answers."""
    k: Some[Count]
    """The numbers of chunks to retrieve. Each is reported separately, as `rag@k`."""
