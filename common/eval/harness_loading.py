"""Tasks of lm-evaluation-harness, by name or from a YAML file, with the Hub's or local rows."""

import difflib
import io
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from common.data.documents import read_objects
from common.data.shards import find_files
from common.errors import UserError, first_line
from common.tasks.benchmarks import local_copy, local_file
from common.tasks.task import Request

HARNESS_SEED = 1234  # lm_eval's own, for NumPy, torch and the choice of the shots
FILE_FORMATS = ("json", "csv", "parquet", "text", "arrow")  # a `dataset_path` that is no Hub id


@contextmanager
def calling_the_harness(failure: str, fix: str) -> Iterator[None]:
    """Run a task's own code, which may raise anything and may draw from the global generators."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(HARNESS_SEED)
    try:
        with redirect_stderr(io.StringIO()):  # its bars would start again with each of our batches
            yield
    except UserError:
        raise
    except Exception as error:
        if "out of memory" in str(error) or isinstance(error, MemoryError):
            raise
        raise UserError(f"{failure}: {type(error).__name__}: {first_line(error)}.", fix) from None
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def load_tasks(request: Request, tokenizer: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the request's tasks and groups by name. `tokenizer` is for those that size prompts."""
    from lm_eval.api.task import ConfigurableTask

    specs = list(map(str, request.tasks))
    if not specs:
        raise UserError(
            "eval=harness needs tasks.", "Add eval.tasks=[sciq], or a YAML file's path."
        )
    download = ConfigurableTask.download

    def read_rows(task: Any, *arguments: Any, **options: Any) -> None:
        is_on_the_hub = task.DATASET_PATH not in FILE_FORMATS and not task.config.custom_dataset
        if request.data_dir is not None and is_on_the_hub:
            task.dataset = _local_splits(task, request.data_dir, _shots(task, request))
        else:
            download(task, *arguments, **options)

    fix = "Check the task's YAML file and its data. eval.data_dir= replaces the Hub by local rows."
    with (
        calling_the_harness(f"lm_eval cannot load {', '.join(specs)}", fix),
        patch.object(ConfigurableTask, "download", read_rows),
        patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False),  # a request, even for a file
    ):
        loaded = _load(specs, tokenizer)
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise UserError(
                f"{name} executes generated code, or needs more than text.", "Leave it out."
            )
        task.set_config("num_fewshot", _shots(task, request))
    for name in (*loaded["tasks"], *loaded["groups"]):
        if Path(str(name)).name != name:
            raise UserError(f"The task's name {name} is not a valid file name.", "Rename it.")
    return loaded["tasks"], loaded["groups"]


def _load(specs: list[str], tokenizer: str) -> Any:
    """Load the tasks. The harness's own are indexed only if needed, as there are thousands."""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    files = {s: Path(s).expanduser().resolve() for s in specs if s.endswith((".yaml", ".yml"))}
    for spec, file in files.items():
        if not file.is_file():
            raise UserError(f"{spec} does not exist.", "Check the path in eval.tasks.")
    # The harness loads a group only by its name, from a folder that it has indexed.
    named = {spec: load_yaml(file, resolve_func=False).get("group") for spec, file in files.items()}
    groups = {spec: name for spec, name in named.items() if name}
    manager = TaskManager(
        include_path=[files[spec].parent for spec in groups],
        include_defaults=bool(groups) or len(files) < len(specs),
        metadata={"tokenizer": tokenizer},
    )
    for spec in specs:
        entry = manager.task_index.get(groups.get(spec, spec))
        if spec in groups and (entry is None or entry.yaml_path != files[spec]):
            raise UserError(
                f"lm_eval does not find the group {groups[spec]} in {spec}.",
                "End the file's name in .yaml, and give the group a name of its own in its folder.",
            )
        if spec not in files and entry is None:
            near = difflib.get_close_matches(spec, manager.all_tasks, 3)
            fix = f"Did you mean {', '.join(near)}?" if near else "`lm_eval ls tasks` lists them."
            raise UserError(f"lm_eval has no task named {spec}.", fix)
    return manager.load([groups.get(spec, spec) for spec in specs])


def _shots(task: Any, request: Request) -> int:
    """As in lm_eval, a task that states 0 keeps it."""
    own = task.config.num_fewshot
    return (own or 0) if own == 0 or request.shots is None else request.shots


def _local_splits(task: Any, data_dir: str, shots: int) -> Any:
    """A split that neither the questions nor the shots come from is left empty."""
    from datasets import Dataset, DatasetDict

    config, name = task.config, task.config.task
    asked = config.test_split or config.validation_split
    pools = [task.fewshot_cfg.split, config.training_split, config.validation_split, asked]
    needed = {asked}
    if shots and (pools[0] or not task.fewshot_cfg.samples):
        needed.add(next(filter(None, pools)))
    splits = {split: Dataset.from_list([]) for split in pools if split}
    for split in sorted(needed):
        if (source := local_copy(data_dir, name, split)) is None:
            raise UserError(
                f"{local_file(data_dir, name, split)} does not exist.",
                f"Save that split of {task.DATASET_PATH} there, or leave out eval.data_dir.",
            )
        files = find_files("eval.data_dir", source, column=None)
        splits[split] = Dataset.from_list([row for file in files for _, row in read_objects(file)])
    return DatasetDict(splits)
