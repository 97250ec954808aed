"""The keys of `mone eval`."""

from typing import Annotated, ClassVar

from common.config import evaluation
from common.config.data import RulerKeys
from common.config.fields import Count, Length, Limit, Location, Needed, Some
from common.config.values import Values
from common.errors import UserError


class Serving(evaluation.Evaluation, when="mone.verbs.serving.Serving"):
    questions: Annotated[Some[Count], Limit(10**6)]
    """The counts of questions at which time and memory are taken."""


class EvalData(RulerKeys):
    """Each key that is not null replaces the run's own."""

    context: Length | None = None
    """The length to score at if `eval.lengths` is null. Null is the run's."""


class EvalConfig(evaluation.EvalConfig):
    options: ClassVar = {"eval": ("niah", "fwe", "niah_fwe", "longbench", "recall_qa", "serving")}

    run: Annotated[Location, Needed("the out= of a `mone train`")]
    """A finished run, an export, a checkpoint, or a folder of runs or of checkpoints."""
    data: EvalData

    @classmethod
    def instead_of(cls, key: str, values: Values) -> UserError | None:
        if key != "data.path":
            return None
        return UserError(
            "This command generates its examples, and takes no data.path.",
            "To hide their needles in your own text, give it as data.haystack=.",
        )
