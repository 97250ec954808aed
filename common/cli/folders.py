"""`eval run=` a folder: a job for each run and export below it, or for each checkpoint in it."""

import os
from collections.abc import Callable
from pathlib import Path

from common.cli.arguments import key_of
from common.cli.jobs import Job
from common.config.evaluation import EvalConfig
from common.runs.folder import RunFolder


def jobs_below(job: Job, config: EvalConfig) -> list[Job]:
    """Return a job per model below `run`, or no jobs if `run` is itself a model or holds none."""
    if config.run is None:
        return []
    root = Path(config.run).expanduser()
    others = tuple(each for each in job.arguments if key_of(each) not in ("run", "out"))
    jobs = []
    for path in _models_below(root, config.is_model):
        name = path.relative_to(root).as_posix().removesuffix(".ckpt")
        out = (f"out={Path(config.out, name)}",) if config.out else ()
        label = ": ".join(filter(None, [job.name, name]))
        jobs.append(Job(label, job.verb, (*others, f"run={path}", *out)))
    return jobs


def _models_below(root: Path, is_model: Callable[[Path], bool]) -> list[Path]:
    """A run that links lead to is taken once."""
    if RunFolder(root.parent).checkpoints == root and (found := sorted(root.glob("step-*.ckpt"))):
        return found
    runs, seen = [], set()
    for parent, folders, files in os.walk(root, followlinks=True):
        real = (path := Path(parent)).resolve()
        if real in seen or real in root.resolve().parents:
            folders.clear()
            continue
        seen.add(real)
        if "run.json" in files or is_model(path):
            if path == root:
                return []
            runs.append(path)
        if "run.json" in files and RunFolder(path).model.name in folders:
            folders.remove(RunFolder(path).model.name)
        folders[:] = sorted(folder for folder in folders if not folder.startswith("."))
    return runs
