"""What both `eval` commands do with their `method` and `eval` keys."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from common.errors import UserError
from common.eval.evaluation import Cell
from common.eval.method import Method, TextModel
from common.eval.scoring import task_cells
from common.plugins import call, find_subclass
from common.tasks.task import Request, Task

IN_THE_LABEL = ("name", "k")  # a row's `method` tells these keys, and its `settings` the others


class Measurement(ABC):
    """An evaluation of a method that scores something else than its answers, such as its speed."""

    @classmethod
    @abstractmethod
    def of(cls, method: Method, request: Request) -> list[Cell]: ...


def build_method(keys: Mapping[str, Any], reader: TextModel, suffix: str = "") -> Method:
    """Build the `method` keys' `_target_`. `suffix` is added to its name."""
    keys = dict(keys)
    if not re.fullmatch(r"[\w.-]{1,64}", str(keys["name"])):
        raise UserError(f"method.name={keys['name']} is not a plain word.")
    if suffix:
        keys["name"] = f"{keys['name']}-{suffix}".removeprefix("icl-")
    kind = find_subclass("method", keys.pop("_target_", None), {}, Method)
    method = call("method", kind, keys | {"reader": reader})
    method.options = {key: value for key, value in keys.items() if key not in IN_THE_LABEL}
    return method


def cells_of(evaluation: Any, method: Method, request: Request) -> list[Cell]:
    """Args:
    evaluation: a `Task`, a `Measurement`, or a function of a `LanguageModel` and the request.
    """
    if isinstance(evaluation, type) and issubclass(evaluation, Task):
        return task_cells(evaluation, method, request)
    if isinstance(evaluation, type) and issubclass(evaluation, Measurement):
        return evaluation.of(method, request)
    return evaluation(method.language_model(), request)
