"""What both `eval` commands do with their `method` and `eval` keys."""

import hashlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from common.base.device import is_mixed
from common.base.hashing import digest
from common.base.plugins import call, find, find_subclass
from common.base.pretrained import require_findable
from common.config.catalog import CONFIGS
from common.config.data import QaRows, Validation, task_keys
from common.config.evaluation import EvalConfig
from common.config.methods import MethodKeys, Rag
from common.config.section import Section
from common.config.values import Values
from common.data.shards import find_files
from common.errors import UserError
from common.eval.bm25 import Bm25
from common.eval.encoder import ADVICE
from common.eval.evaluation import Cell, Summary
from common.eval.harness import commonsense
from common.eval.harness_tasks import harness
from common.eval.interference import interference
from common.eval.language_model import LanguageModel
from common.eval.method import Echo, InContext, Method, TextModel
from common.eval.mqar import mqar
from common.eval.perplexity import perplexity, position
from common.eval.retrieval import Retrieval
from common.eval.scoring import task_cells
from common.runs.results import MODEL_IDENTITY
from common.tasks.haystack import HAYSTACKS
from common.tasks.longbench import LongBench
from common.tasks.needles import RulerTask
from common.tasks.qa import Qa
from common.tasks.quotes import Quotes
from common.tasks.recall_qa import RecallQa
from common.tasks.task import Request, Task

IN_THE_LABEL = ("name", "k")  # these keys go into a row's `method`, and others into `settings`
READ_PATH = (Qa, Quotes, perplexity, position)  # a user's task reads `data.path` in its own way
LIBRARIES = {"torch", "transformers"}
# The keys that select the rows that a run trained on.
OF_ROWS = {*QaRows.model_fields, *Validation.model_fields, "column", "train_rows"}


class Measurement(ABC):
    """An evaluation that measures something other than a method's answers, such as its speed."""

    @classmethod
    @abstractmethod
    def of(cls, method: Method, request: Request) -> list[Cell]: ...


Cells = Sequence[Cell | Summary]
Evaluation = type[Task] | type[Measurement] | Callable[[LanguageModel, Request], Cells]

EVALUATIONS: dict[str, Evaluation] = {
    "ruler": RulerTask,
    "qa": Qa,
    "quotes": Quotes,
    "longbench": LongBench,
    "recall_qa": RecallQa,
    "perplexity": perplexity,
    "position": position,
    "commonsense": commonsense,
    "harness": harness,
    "interference": interference,
    "mqar": mqar,
}
METHODS = {"icl": InContext, "echo": Echo, "rag": Retrieval, "bm25": Bm25}


def find_evaluation(config: EvalConfig, **own: Evaluation) -> tuple[Evaluation, Request]:
    """Return what the `eval` keys name, and their request. A program may add its `own`."""
    request = Request(**config.eval.model_dump(exclude={"target"}))
    return find("evaluation", config.eval.target, EVALUATIONS | own), request


def changes_in(keys: Section) -> Values:
    """Return those of a command's `data` keys that replace the run's own."""
    return keys.model_dump(exclude_none=True)


def require_paths(config: EvalConfig, evaluation: Evaluation, data: Values) -> None:
    """Refuse a path that does not exist, before any model loads. See also `with_data_read`."""
    if is_needles(evaluation) and data.get("haystack") not in (None, *HAYSTACKS):
        find_files("data.haystack", data["haystack"])
    if evaluation in (perplexity, position) and data.get("path") is not None:
        find_files("data.path", data["path"], column=None, held_out=True)
    definitions = [task for task in config.eval.tasks if task.endswith((".yaml", ".yml"))]
    paths = [("eval.data_dir", config.eval.data_dir), *(("eval.tasks", x) for x in definitions)]
    for key, path in paths:
        require_path(key, path)
    require_encoder(config.method)


def require_encoder(method: MethodKeys) -> None:
    if isinstance(method, Rag):
        require_findable("encoder", method.encoder, ADVICE)


def require_path(key: str, path: str | None) -> None:
    if path is not None and not os.path.exists(Path(path).expanduser()):  # noqa: PTH110
        raise UserError(f"{key}={path} does not exist.", "Check the path.")


def is_needles(evaluation: Evaluation) -> bool:
    """Whether it takes its examples from RULER's generators."""
    return getattr(evaluation, "data_keys", None) == RulerTask.data_keys


def trained_parts(trained: Values, target: str, evaluation: Evaluation) -> dict[str, Values]:
    """Return by name the `data` keys of each part of a run's data that an evaluation scores.

    A run with no such part gives those of any task that it trained on. The name is then empty.
    """

    def is_scored(keys: Values) -> bool:
        source = keys.get("_target_")
        return source == target or (is_needles(evaluation) and source == "niah_fwe")

    parts = {name: keys for name, keys in (trained.get("sources") or {}).items() if is_scored(keys)}
    return parts or {"": task_keys(trained, target)}


def inherited(trained: Values, keys: Section, target: str, evaluation: Evaluation) -> Values:
    """Return those of a run's `data` keys that still hold, given the command's own `keys`."""
    changes, dropped = changes_in(keys), set()
    if evaluation in READ_PATH and trained.get("_target_") != target:
        dropped = OF_ROWS
    elif evaluation in READ_PATH and "path" in changes:
        # A column that the command has no key for can only be the run's.
        dropped = {k for k in OF_ROWS if not k.endswith("column") or k in type(keys).model_fields}
    elif evaluation in READ_PATH and "split" in changes:  # all of it, and not a held-out part
        dropped = set(Validation.model_fields)
    return {key: value for key, value in trained.items() if key not in {"_target_", *dropped}}


def cells_by_part(evaluation: Evaluation, method: Method, requests: dict[str, Request]) -> Cells:
    """Return the cells for each part of a mixture. Parts with the same examples count once."""
    read = getattr(evaluation, "data_keys", None)
    names: dict[str, str] = {}
    for name, request in requests.items():
        data = [(key, request.data.get(key)) for key in read or sorted(request.data)]
        names.setdefault(repr([data, request.context]), name)
    cells: list[Cell | Summary] = []
    for name in names.values():
        labels = {"part": name} if len(names) > 1 else {}
        cells += cells_of(evaluation, method, requests[name], **labels)
    return cells


def build_method(keys: MethodKeys, reader: TextModel, suffix: str = "", **own: type) -> Method:
    """Build the `method`, with `suffix` after its name. A program may add its `own` kinds."""
    name = f"{keys.name}-{suffix}".removeprefix("icl-") if suffix else keys.name
    kind = find_subclass("method", keys.target, METHODS | own, Method)
    arguments = keys.model_dump(exclude={"target"})
    method = call("method", kind, arguments | {"name": name, "reader": reader})
    method.options = {key: value for key, value in arguments.items() if key not in IN_THE_LABEL}
    return method


def cells_of(evaluation: Evaluation, method: Method, request: Request, **labels: str) -> Cells:
    """Return the cells that score `method` on an evaluation, each tied to the model's identity.

    Args:
        labels: further settings of each cell.
    """
    cells: Cells
    if not isinstance(evaluation, type):
        cells = evaluation(method.language_model(), request)
    elif issubclass(evaluation, Task):
        cells = task_cells(evaluation, method, request)
    elif issubclass(evaluation, Measurement):
        cells = evaluation.of(method, request)
    else:
        cause = f"{evaluation.__name__} cannot be used as the evaluation."
        raise UserError(cause, "Name a subclass of common.tasks.task.Task.")
    code = _own_code([evaluation, type(method), *map(type, method.reader.model.modules())])
    labels[MODEL_IDENTITY] = digest([method.identity, code])
    if is_mixed(method.reader.decoder.model.device):
        labels["precision"] = "bf16-mixed"
    return [replace(cell, settings=cell.settings | labels) for cell in cells]


def _own_code(definitions: list[object]) -> list[str]:
    """Hash the files in which the user has defined a task, a method or a layer."""
    ours = {folder.name for folder in CONFIGS.iterdir()}  # each of our packages has one
    names = {getattr(each, "__module__", "") for each in definitions}
    theirs = (name for name in sorted(names) if name.partition(".")[0] not in ours | LIBRARIES)
    files = (Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in theirs)
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()]
