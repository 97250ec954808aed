"""What a plan's jobs download. `prepare` fetches these, and `pilot` checks access to them."""

from collections.abc import Iterator
from functools import partial

import torch

from common.cli.jobs import Job, Launcher
from common.config import data
from common.config.data import RulerSettings, task_keys
from common.config.evaluation import EvalConfig, Needles
from common.config.methods import Rag
from common.config.training import TrainingConfig
from common.data.fineweb import FineWeb
from common.data.hub import Download, model_download, rows_download
from common.eval.encoder import ADVICE, load_encoder
from common.reproduce.costs import longest_trainings, parts_of, trainings_of
from common.reproduce.plan import Paper
from common.tasks.benchmarks import BENCHMARKS, LOCAL_COPIES
from common.tasks.haystack import ESSAYS, OTHER_PROSE
from common.tasks.qa_rows import is_on_hub
from common.tasks.ruler import KINDS
from common.tasks.source import TaskSource


def downloads_of(paper: Paper, jobs: list[Job], launcher: Launcher) -> list[Download]:
    """Return each download once. Nothing is asked of the Hub yet."""
    found: list[Download] = []
    trainings = trainings_of(jobs, launcher)
    for job in jobs:
        config = launcher.config(job)
        if isinstance(config, TrainingConfig):
            found += paper.model_downloads(config)
        elif job.needs and isinstance(config, EvalConfig):
            found += _of_evaluation(config, trainings[job.needs])
    for config in longest_trainings(jobs, launcher):
        found += _of_data(paper, config)
    first: dict[str, Download] = {}
    for download in found:
        first.setdefault(download.name, download)
    return list(first.values())


def _of_data(paper: Paper, config: TrainingConfig) -> Iterator[Download]:
    for part, samples in parts_of(paper.build_source(config.data), config.samples):
        if isinstance(part, FineWeb):
            yield from part.downloads(samples)
        elif isinstance(part, TaskSource) and isinstance(keys := part.keys, data.NiahFwe):
            yield from _essays(keys.haystack, keys.tasks)
        elif isinstance(part, TaskSource) and isinstance(keys := part.keys, data.Qa):
            yield from _questions(keys.path, keys.subset, keys.split or "train")
            yield from _questions(keys.validation_path, keys.subset, "validation")


def _of_evaluation(config: EvalConfig, trained: TrainingConfig) -> Iterator[Download]:
    asked, given = config.eval, config.to_dict().get("data", {})
    if asked.data_dir is None and asked.stand_ins != "always":
        for each in (BENCHMARKS[task] for task in asked.tasks if task in BENCHMARKS):
            yield rows_download(each.hub_id, each.config, each.split, LOCAL_COPIES)
    if asked.data_dir is None and isinstance(asked, Needles):
        haystack = given.get("haystack") or task_keys(trained.data.source_keys()).get("haystack")
        yield from _essays(haystack or RulerSettings().haystack, asked.tasks or list(KINDS))
    if asked.target == "qa":
        yield from _questions(
            given.get("path"), given.get("subset"), given.get("split") or "validation"
        )
    if isinstance(config.method, Rag):
        name = config.method.encoder
        fetch = partial(load_encoder, name, None, torch.device("cpu"))
        yield from model_download(name, "encoder", fetch, ADVICE, weights=True)


def _essays(haystack: str, tasks: list[str]) -> Iterator[Download]:
    if haystack == "essays" and any(not KINDS[task].in_noise for task in tasks if task in KINDS):
        yield rows_download(ESSAYS, None, "train", OTHER_PROSE)


def _questions(path: str | None, subset: str | None, split: str) -> Iterator[Download]:
    if path and is_on_hub(path):
        yield rows_download(path, subset, split, "Or give files as data.path=.")
