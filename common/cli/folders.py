"""`eval run=` a folder: a job for each run below it, or for each of a run's checkpoints."""

from pathlib import Path

from common.cli.arguments import key_of
from common.cli.jobs import Job
from common.config.evaluation import EvalConfig
from common.run_folder import RunFolder
from common.walk import folders_below


def jobs_below(job: Job, config: EvalConfig) -> list[Job]:
    """Return a job per model below `run`, or no jobs if `run` is itself a model or holds none."""
    if config.run is None:
        return []
    root = Path(config.run).expanduser()
    others = tuple(each for each in job.arguments if key_of(each) not in ("run", "out"))
    jobs = []
    for path in _models_below(root):
        name = path.relative_to(root).as_posix().removesuffix(".ckpt")
        out = (f"out={Path(config.out, name)}",) if config.out else ()
        label = ": ".join(filter(None, [job.name, name]))
        jobs.append(Job(label, job.verb, (*others, f"run={path}", *out)))
    return jobs


def _models_below(root: Path) -> list[Path]:
    """Return the checkpoints in `root`, or else the runs below it, each only once."""
    if RunFolder(root.parent).checkpoints == root and (found := sorted(root.glob("step-*.ckpt"))):
        return found
    runs = []
    for path, files in folders_below(root):
        if not files:
            continue
        if path == root and any(f == "run.json" or f.endswith(".safetensors") for f in files):
            return []
        if "run.json" in files:
            runs.append(path)
    return sorted(runs)
