"""From the `data` keys to their source."""

from common.base.plugins import call, find_subclass
from common.config import data as sections
from common.config.data import Data
from common.data.fineweb import FineWeb
from common.data.interference import Interference
from common.data.local import Local, Stdlib
from common.data.mqar import Mqar
from common.data.packed import PackedText
from common.data.recall import Recall
from common.data.rules import DATA_VERSION, DataRules
from common.data.source import Source
from common.errors import UserError
from common.tasks.mix import Mix, TaskMix, naming, parts_of
from common.tasks.niah_fwe import NiahFwe
from common.tasks.qa import Qa
from common.tasks.quotes import Quotes
from common.tasks.source import TaskSource
from common.tasks.task import Task

SOURCES: dict[str, type] = {
    "stdlib": Stdlib,
    "local": Local,
    "fineweb": FineWeb,
    "recall": Recall,
    "interference": Interference,
    "mqar": Mqar,
    "niah_fwe": NiahFwe,
    "qa": Qa,
    "quotes": Quotes,
    "mix": Mix,
}


def build_source(data: Data, version: int = DATA_VERSION) -> Source:
    """Return the source that `data` names. A task's context goes into its prompt by default.

    Args:
        version: the `data_version` of the run that is resumed or scored.
    """
    kind = find_subclass("data", data.target, SOURCES, (Source, Task))
    data, rules = _typed_for(kind, data), DataRules.of(version)
    if isinstance(data, sections.Mix):
        return _build_mix(data, version)
    if isinstance(data, sections.Tasks) and issubclass(kind, Task):
        return TaskSource(kind, data, rules)
    if issubclass(kind, PackedText | NiahFwe):
        return kind(data, rules)
    return call("data", kind, data.arguments())


def build_task_source(data: Data, version: int = DATA_VERSION) -> TaskSource | TaskMix:
    """Like `build_source`, for a model with a memory: the context stays apart by default."""
    kind = find_subclass("data", data.target, SOURCES, (Source, Task))
    if not issubclass(kind, Task | TaskSource | Mix):
        raise UserError(
            f"The source {data.target} has no contexts and questions.",
            "Choose a task, such as data=niah_fwe.",
        )
    in_context = bool(getattr(data, "in_context", None))
    source = build_source(data.model_copy(update={"in_context": in_context}), version)
    assert isinstance(source, TaskSource | TaskMix)
    return source


def _typed_for(kind: type, data: Data) -> Data:
    """Only once an import path is imported is it known to name a task, or a built-in's subclass."""
    name = next((name for name, own in SOURCES.items() if issubclass(kind, own)), None)
    section = Data.kind_named(name)
    if issubclass(kind, Task) and name is None:
        section = sections.Tasks
    if isinstance(data, section):
        return data
    return section.parse(data.model_dump(by_alias=True), "data.")


def _build_mix(data: sections.Mix, version: int) -> Mix:
    sources: dict[str, Source] = {}
    for name, part in parts_of(data).items():
        with naming(name):
            if data.in_context is not None:
                part = part.model_copy(update={"in_context": data.in_context})
                sources[name] = build_task_source(part, version)
            elif part.context > data.context or part.keeps_context_apart:
                raise UserError(f"Its samples must be sequences of at most {data.context} tokens.")
            else:
                sources[name] = build_source(part, version)
    kind = Mix if data.in_context is None else TaskMix
    return kind(data, sources, DataRules.of(version))
