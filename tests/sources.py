"""Sources, rows and examples, from plain keys."""

from common.config.data import Data
from common.data.rules import DATA_VERSION
from common.tasks.building import build_source
from common.tasks.qa_rows import Columns, read_table
from common.tasks.task import Split

COLUMNS = Columns("context", "question", "answers")


def source_of(target, version=DATA_VERSION, **keys):
    sizes = {"batch_size": 1, "micro_batch_size": 1, "validation_samples": 1}
    return build_source(Data.parse({"_target_": target} | sizes | keys, "data."), version)


def table_of(path, **columns):
    return read_table("data.path", str(path), COLUMNS._replace(**columns), None, "validation")


def example_of(source, task, length, index):
    """Return a test example of a source that has its tokenizer."""
    return source.open_task(task).example(Split("test"), index, length)
