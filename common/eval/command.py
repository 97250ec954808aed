"""What both `eval` commands do with their `method` and `eval` keys."""

import hashlib
import os
import sys
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.base.device import is_mixed
from common.base.hashing import digest
from common.base.plugins import call, find, find_subclass
from common.base.pretrained import require_findable
from common.config.catalog import shipped_targets
from common.config.data import Data, NiahFwe, QaKeys
from common.config.evaluation import EvalConfig, Evaluation
from common.config.methods import MethodKeys, Rag
from common.config.section import Section
from common.config.values import Values
from common.data.shards import find_files
from common.errors import UserError
from common.eval.encoder import ADVICE
from common.eval.evaluation import Cell
from common.eval.method import Method, TextModel
from common.eval.perplexity import perplexity, position
from common.eval.scoring import task_cells
from common.runs.results import MODEL_IDENTITY
from common.tasks.haystack import HAYSTACKS
from common.tasks.needles import RulerTask
from common.tasks.qa import Qa
from common.tasks.quotes import Quotes
from common.tasks.task import Request, Task

IN_THE_LABEL = ("name", "k")  # these keys go into a row's `method`, and others into `settings`
READ_PATH = (Qa, Quotes, perplexity, position)  # a user's task reads `data.path` in its own way
LIBRARIES = {"torch", "transformers"}
# The keys that select the rows that a run trained on.
OF_ROWS = {*QaKeys.model_fields, "column", "validation_path", "validation_share", "train_rows"}


class Measurement(ABC):
    """An evaluation that measures something other than a method's answers, such as its speed."""

    @classmethod
    @abstractmethod
    def of(cls, method: Method, request: Request) -> list[Cell]: ...


def find_evaluation(keys: Evaluation) -> tuple[Any, Request]:
    """Return the evaluation that the `eval` keys name, for `cells_of`, and its `Request`."""
    return find("evaluation", keys.target, {}), call("eval", Request, keys.arguments())


def require_paths(config: EvalConfig, evaluation: Any, data: Values) -> None:
    """Refuse a path that does not exist, before any model loads. See also `with_data_read`."""
    if is_needles(evaluation) and data.get("haystack") not in (None, *HAYSTACKS):
        find_files("data.haystack", data["haystack"])
    if evaluation in (perplexity, position) and data.get("path") is not None:
        find_files("data.path", data["path"], column=None, held_out=True)
    definitions = [task for task in config.eval.tasks or () if task.endswith((".yaml", ".yml"))]
    paths = [("eval.data_dir", config.eval.data_dir), *(("eval.tasks", x) for x in definitions)]
    for key, path in paths:
        require_path(key, path)
    if isinstance(config.method, Rag):
        require_findable("encoder", config.method.encoder, ADVICE)


def require_path(key: str, path: str | None) -> None:
    if path is not None and not os.path.exists(Path(path).expanduser()):  # noqa: PTH110
        raise UserError(f"{key}={path} does not exist.", "Check the path.")


def is_needles(evaluation: Any) -> bool:
    """Whether it takes its examples from RULER's generators."""
    return getattr(evaluation, "data_keys", None) == RulerTask.data_keys


def trained_parts(trained: Values, target: str, evaluation: Any) -> dict[str, Values]:
    """Return by name the `data` keys of each part of a run's data that an evaluation scores.

    A run with no such part gives those of any task that it trained on. The name is then empty.
    """

    def is_scored(keys: Values) -> bool:
        source = keys.get("_target_")
        return source == target or (is_needles(evaluation) and Data.kind_named(source) is NiahFwe)

    parts = {name: keys for name, keys in (trained.get("sources") or {}).items() if is_scored(keys)}
    return parts or {"": Data.view(trained).task_keys(target).given()}


def inherited(trained: Values, keys: Section, target: str, evaluation: Any) -> Values:
    """Return those of a run's `data` keys that still hold, given the command's own `keys`."""
    changes, dropped = keys.chosen(), set()
    if evaluation in READ_PATH and trained.get("_target_") != target:
        dropped = OF_ROWS
    elif evaluation in READ_PATH and "path" in changes:
        # A column that the command has no key for can only be the run's.
        dropped = {k for k in OF_ROWS if not k.endswith("column") or k in type(keys).model_fields}
    elif evaluation in READ_PATH and "split" in changes:  # all of it, and not a held-out part
        dropped = {"validation_path", "validation_share"}
    return {key: value for key, value in trained.items() if key not in {"_target_", *dropped}}


def cells_by_part(evaluation: Any, method: Method, requests: dict[str, Request]) -> list[Cell]:
    """Return the cells for each part of a mixture. Parts with the same examples count once."""
    read = getattr(evaluation, "data_keys", None)
    names: dict[str, str] = {}
    for name, request in requests.items():
        data = [(key, request.data.get(key)) for key in read or sorted(request.data)]
        names.setdefault(repr([data, request.context]), name)
    cells = []
    for name in names.values():
        labels = {"part": name} if len(names) > 1 else {}
        cells += cells_of(evaluation, method, requests[name], **labels)
    return cells


def build_method(keys: MethodKeys, reader: TextModel, suffix: str = "") -> Method:
    """Build the `method` keys' `_target_`. `suffix` is added to its name."""
    name = f"{keys.name}-{suffix}".removeprefix("icl-") if suffix else keys.name
    kind, arguments = find_subclass("method", keys.target, {}, Method), keys.arguments()
    method = call("method", kind, arguments | {"name": name, "reader": reader})
    method.options = {key: value for key, value in arguments.items() if key not in IN_THE_LABEL}
    return method


def cells_of(evaluation: Any, method: Method, request: Request, **labels: str) -> list[Cell]:
    """Return the cells that score `method` on an evaluation, each tied to the model's identity.

    Args:
        evaluation: a `Task`, a `Measurement`, or a function of a `LanguageModel` and the request.
        labels: further settings of each cell.
    """
    if isinstance(evaluation, type) and issubclass(evaluation, Task):
        cells = task_cells(evaluation, method, request)
    elif isinstance(evaluation, type) and issubclass(evaluation, Measurement):
        cells = evaluation.of(method, request)
    else:
        cells = evaluation(method.language_model(), request)
    code = _own_code([evaluation, type(method), *map(type, method.reader.model.modules())])
    labels[MODEL_IDENTITY] = digest([method.identity, code])
    if is_mixed(method.reader.decoder.model.device):
        labels["precision"] = "bf16-mixed"
    return [replace(cell, settings=cell.settings | labels) for cell in cells]


def _own_code(definitions: list[Any]) -> list[str]:
    """Hash the files in which the user has defined a task, a method or a layer."""
    ours = {target.partition(".")[0] for target in shipped_targets("eval").values() if target}
    names = {getattr(each, "__module__", "") for each in definitions}
    theirs = (name for name in sorted(names) if name.partition(".")[0] not in ours | LIBRARIES)
    files = (Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in theirs)
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
