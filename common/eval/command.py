"""What both `eval` commands do with their `method` and `eval` keys."""

from abc import ABC, abstractmethod
from typing import Any

from common.config.evaluation import Evaluation
from common.config.methods import MethodKeys
from common.eval.evaluation import Cell
from common.eval.method import Method, TextModel
from common.eval.scoring import task_cells
from common.plugins import call, find, find_subclass
from common.tasks.task import Request, Task

IN_THE_LABEL = ("name", "k")  # these keys go into a row's `method`, and others into `settings`


class Measurement(ABC):
    """An evaluation that measures something other than a method's answers, such as its speed."""

    @classmethod
    @abstractmethod
    def of(cls, method: Method, request: Request) -> list[Cell]: ...


def find_evaluation(keys: Evaluation) -> tuple[Any, Request]:
    """Return the evaluation that the `eval` keys name, for `cells_of`, and its `Request`."""
    return find("evaluation", keys.target, {}), call("eval", Request, keys.arguments())


def build_method(keys: MethodKeys, reader: TextModel, suffix: str = "") -> Method:
    """Build the `method` keys' `_target_`. `suffix` is added to its name."""
    name = f"{keys.name}-{suffix}".removeprefix("icl-") if suffix else keys.name
    kind, arguments = find_subclass("method", keys.target, {}, Method), keys.arguments()
    method = call("method", kind, arguments | {"name": name, "reader": reader})
    method.options = {key: value for key, value in arguments.items() if key not in IN_THE_LABEL}
    return method


def cells_of(evaluation: Any, method: Method, request: Request) -> list[Cell]:
    """Return the cells that score `method` on an evaluation.

    Args:
        evaluation: a `Task`, a `Measurement`, or a function of a `LanguageModel` and the request.
    """
    if isinstance(evaluation, type) and issubclass(evaluation, Task):
        return task_cells(evaluation, method, request)
    if isinstance(evaluation, type) and issubclass(evaluation, Measurement):
        return evaluation.of(method, request)
    return evaluation(method.language_model(), request)
