"""`Plan` and its helpers, with which a reproduction target lists its jobs and reads results.

A target is a function from a `Plan` to its exhibits. It is called before its jobs run, to list
them, and again for the report. A result that is not on disk is None, and shows as missing. Jobs
that depend on the results of others are `waiting`, and the target is called again after those.
"""

import csv
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from common.base.terminal import quantity_range
from common.cli.arguments import key_of
from common.cli.jobs import Job
from common.config.values import Values
from common.config.verbs import Scale
from common.data.hub import Download
from common.data.source import Source
from common.data.tokenizer import Tokenizer
from common.errors import UserError
from common.eval.intervals import Estimate
from common.report.caveats import add_caveats
from common.report.comparisons import difference
from common.report.exhibit import Exhibit
from common.report.runs import Run, across, figure
from common.report.writing import Wording

DEVICE_KEYS = ("trainer", "trainer.accelerator", "trainer.devices", "trainer.num_nodes")
PAIRED = (
    "Runs with the same seed share their initialization and data order. Intervals are 95% "
    "Student's t-intervals over seeds, not corrected for multiple comparisons."
)

Keys = TypeVar("Keys", bound=Scale)
Target = Callable[["Plan[Any]"], list[Exhibit]]


class Size(NamedTuple):
    """The cost of a training job."""

    tokens: int
    flops: float
    disk: int  # bytes
    parameters: int  # that are trained
    vocab_size: int


@dataclass(frozen=True)
class Paper:
    """A paper's reproduction targets.

    Args:
        program: the name of the command.
        scale: the section that declares the keys of its scales.
        targets: the paper's own tables and figures, which `all` selects.
        studies: further targets.
        evaluation_keys: the prefixes of the keys that go to `eval` instead of `train`.
        training_size: returns the cost of a `train` config, without downloading anything.
        answering_flops: the FLOPs of one example, from a `train` config, a method and a length.
        load_tokenizer, build_source: open the data of a `train` config as its training does.
        model_downloads: what the model of a `train` config needs from the Hub.
        wording: the display names for its reports.
        by_name_only: the studies that the target `studies` leaves out.
        smaller: the changes to a scale's keys that a budget may make, the largest models first.
        check_kernels: tests the fused kernels of a `train` config on a device, and names them.
    """

    program: str
    scale: type[Scale]
    targets: dict[str, Target]
    studies: dict[str, Target]
    evaluation_keys: tuple[str, ...]
    training_size: Callable[[Any], Size]
    answering_flops: Callable[[Any, str, int], float]
    load_tokenizer: Callable[[Any], Tokenizer]
    build_source: Callable[..., Source]
    model_downloads: Callable[[Any], list[Download]]
    wording: Wording
    by_name_only: tuple[str, ...] = ()
    smaller: Callable[[Any], list[Values]] = lambda _: [{}]
    check_kernels: Callable[[Any, torch.device], list[str]] = lambda *_: []


class Plan(Generic[Keys]):
    """The jobs that a reproduction needs, and the runs that they write.

    Args:
        scale: the name of the chosen `scale=`.
        keys: that scale's keys.
        overrides: the user's overrides for the jobs.
    """

    def __init__(
        self, paper: Paper, out: Path, scale: str, keys: Keys, overrides: list[str]
    ) -> None:
        self.paper = paper
        self.out = out
        self.scale = scale
        self.keys = keys
        self.jobs: dict[str, Job] = {}
        self.runs: dict[str, Run] = {}
        self.waiting: set[str] = set()  # training jobs whose arguments depend on pending results
        self.settled: set[str] = set()  # training jobs that diverged, which counts as a result
        self._for_training = [
            o for o in overrides if not key_of(o).startswith(paper.evaluation_keys)
        ]
        self._for_evaluation = [
            o for o in overrides if o not in self._for_training or key_of(o) in DEVICE_KEYS
        ]

    def ready(self) -> list[Job]:
        """Return the jobs that can run now."""
        held = self.waiting | self.settled
        return [job for job in self.jobs.values() if held.isdisjoint((job.name, job.needs))]

    def is_given(self, *beginnings: str) -> bool:
        """Return whether the user has set a training key with one of these prefixes."""
        return any(key_of(override).startswith(beginnings) for override in self._for_training)

    def train(
        self,
        name: str,
        *arguments: str,
        seeds: Sequence[int] = (),
        defaults: Sequence[str] = (),
        ignoring: tuple[str, ...] = (),
        usual: Sequence[str] | None = None,
        moving: Callable[[str], str] = str,
    ) -> list[Run]:
        """Add a training job per seed, and return the runs. Targets share runs of the same name.

        Args:
            defaults: overrides that the user's own may replace.
            ignoring: the prefixes of the user's keys that do not apply to these runs.
            usual: overrides to use instead of the scale's `train`.
            moving: rewrites each of the user's overrides, where these runs have its key elsewhere.
        """
        usual = [*(self.keys.train if usual is None else usual), *defaults]
        users = [moving(o) for o in self._for_training if not key_of(o).startswith(ignoring)]
        return [
            self.job(
                f"runs/{name}-seed{seed}",
                "train",
                *self._joined(usual, users, (*arguments, f"seed={seed}")),
                scaled=False,
            )
            for seed in seeds or self.keys.seeds
        ]

    def job(self, name: str, verb: str, *arguments: str, scaled: bool = True) -> Run:
        """Add a job that takes `train`'s keys. `scaled` adds the scale's and user's overrides."""
        given = (
            self._joined(self.keys.train, self._for_training, arguments) if scaled else arguments
        )
        self.jobs[name] = Job(name, verb, (*given, f"out={self.out / name}"))
        if name not in self.runs:
            try:
                self.runs[name] = Run(self.out / name, name)
            except UserError:  # the report names it among the problems
                self.runs[name] = Run(self.out / name / "unreadable", name)
        return self.runs[name]

    def evaluate(
        self, runs: Sequence[Run], name: str, *arguments: str, defaults: Sequence[str] = ()
    ) -> None:
        """Add an `eval` job for each run.

        Args:
            defaults: overrides that the user's own may replace.
        """
        users = [
            o
            for o in self._for_evaluation
            if "method=rag" in arguments or "method." not in key_of(o)
        ]
        for run in runs:
            usual = [
                o.replace("=RUN/", f"={run.folder.path}/") for o in (*self.keys.eval, *defaults)
            ]
            given = (*self._joined(usual, users, arguments), f"run={run.folder.path}")
            self.jobs[f"{run.name}: {name}"] = Job(f"{run.name}: {name}", "eval", given, run.name)

    def _joined(self, usual: Sequence[str], users: Sequence[str], own: Sequence[str]) -> list[str]:
        if clash := min(set(map(key_of, users)) & set(map(key_of, own)), default=None):
            word = clash.rpartition(".")[2].replace("lr", "rates")
            related = [f"{self.paper.program}.{key}" for key, _ in self.keys if word in key]
            see = f" --help explains the related keys: {', '.join(related)}." if related else ""
            raise UserError(f"This target sets {clash} itself.", f"Leave it out.{see}")
        return list({key_of(o): o for o in (*usual, *users, *own)}.values())


def result(runs: Sequence[Run], task: str, metric: str, **others: Any) -> Estimate | None:
    """Return one run's value, or its mean over the runs of several seeds."""
    return across([figure(run.row(task, metric, **others)) for run in runs])


def change(
    base: Sequence[Run],
    runs: Sequence[Run],
    task: str,
    metric: str,
    base_method: str | None = None,
    **others: Any,
) -> Estimate | None:
    """Return the value of `runs` minus that of `base`, paired by seed."""
    of_base = others | ({"method": base_method} if base_method else {})
    return difference(
        [figure(run.row(task, metric, **of_base)) for run in base],
        [figure(run.row(task, metric, **others)) for run in runs],
    )


def with_provenance(exhibit: Exhibit, plan: Plan, tasks: Iterable[str]) -> Exhibit:
    """Add the number of examples, and any departures from the paper's data, to the caption."""
    newest = {
        (name, row["task"], row.get("method"), row.get("length")): (run, row)
        for name, run in plan.runs.items()
        for row in run.rows
        if row["task"] in tasks
    }
    if not newest:
        return exhibit
    count = quantity_range([row["n"] for _, row in newest.values()], "example")
    exhibit.note = f"{exhibit.note} Each of our values is based on {count}.".strip()
    add_caveats(exhibit, newest.values())
    return exhibit


def listed(values: Iterable[object]) -> str:
    return f"[{','.join(map(str, values))}]"


def published(package: str, name: str, **wanted: object) -> list[dict[str, str]]:
    """Return the rows of a paper's table that have the `wanted` values."""
    text = (resources.files(package) / "published" / f"{name}.csv").read_text("utf-8")
    rows = csv.DictReader(text.splitlines())
    return [row for row in rows if all(row[key] == str(value) for key, value in wanted.items())]
