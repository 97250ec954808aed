"""The keys of `mone eval`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from common.config import evaluation
from common.config.data import QaKeys, RulerKeys
from common.config.fields import Count, Length, Limit, Location, Needed, Some
from mone.schema.methods import Answering


class Serving(evaluation.Evaluation, when="serving"):
    questions: Annotated[Some[Count], Limit(10**6)] = Field([1, 10, 100])
    """The numbers of questions for which total time and peak memory are measured."""


class EvalData(RulerKeys, QaKeys):
    """Each key that is not null replaces the run's own. A `path` brings its own columns."""

    column: Location | None = None
    """For `eval=quotes`, the column or field that holds the text."""
    context: Length | None = None
    """The length to evaluate at if `eval.lengths` is null. Null uses the run's training context."""


class EvalConfig(Answering, evaluation.EvalConfig):
    yaml_file = "mone/eval.yaml"

    run: Annotated[Location, Needed("the out= of a `mone train`")]
    """A finished run, an export, a checkpoint, or a folder of them."""
    data: EvalData
    precision: Literal["auto", "bf16-mixed"] = "auto"
    """The evaluation precision. `auto` uses bfloat16 on a GPU that supports it, and float32 on a
    CPU. `bf16-mixed` is two to three times as fast on a CPU with bfloat16 units, and far slower on
    other CPUs."""

    @staticmethod
    def is_model(folder: Path) -> bool:
        return (folder / "mone.json").is_file()
