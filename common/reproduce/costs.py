"""What a plan's jobs cost: at the speed that `pilot` measured, or else at an assumed one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from common.cli.jobs import Job, Launcher
from common.config.estimate import Estimated
from common.config.evaluation import EvalConfig
from common.config.training import TrainingConfig
from common.data.packed import PackedText
from common.data.source import Source
from common.errors import UserError
from common.reproduce.plan import Paper, Size
from common.reproduce.workloads import sequences_of
from common.train.rates import Rate, find_rate


class Cost(NamedTuple):
    tokens: int
    flops: float
    disk: int  # bytes
    hours: float  # summed over the devices
    rate: Rate | None  # of the job, or of the training that it scores. None: the speed is assumed.


class Costs:
    """Sizes the jobs without any download.

    Args:
        asked: the command's `gpu` and `mfu`.
    """

    def __init__(self, paper: Paper, launcher: Launcher, asked: Estimated) -> None:
        self.paper, self.launcher, self.asked = paper, launcher, asked
        # Sizing takes seconds, so it is done once per recipe: a config without its seed and rates.
        self._recipes: dict[str, TrainingConfig] = {}
        self._size = cache(lambda recipe: paper.training_size(self._recipes[recipe]))
        self._answering = cache(
            lambda recipe, *asked: paper.answering_flops(self._recipes[recipe], *asked)
        )

    def size(self, config: TrainingConfig) -> Size:
        return self._size(self._recipe(config))

    def of(self, jobs: list[Job], gpus_only: bool = False) -> dict[str, Cost]:
        """Return by name the cost of each training and evaluation.

        Args:
            gpus_only: ignore a speed that was measured on a CPU.
        """
        costs, trainings = {}, trainings_of(jobs, self.launcher)
        for name, config in trainings.items():
            size, rate = self.size(config), find_rate(config, self.asked)
            if rate and (rate.is_gpu or not gpus_only):
                hours = rate.hours(config.trainer.max_steps)
            else:
                hours, rate = self.asked.gpu_hours(size.flops), None
            costs[name] = Cost(size.tokens, size.flops, size.disk, hours, rate)
        for job in jobs:
            if job.needs and isinstance(scoring := self.launcher.config(job), EvalConfig):
                costs[job.name] = self._scoring(scoring, trainings[job.needs], costs[job.needs])
        return costs

    def token_caches(self, jobs: list[Job]) -> Counter[Path]:
        """Return by cache folder the bytes of the tokens that the trainings read."""
        largest: dict[tuple[Path, str], int] = {}
        for config in longest_trainings(jobs, self.launcher):
            with suppress(UserError):  # a corpus need not be on the machine that plans
                source = self.paper.build_source(config.data)
                for part, samples in parts_of(source, config.samples):
                    if isinstance(part, PackedText):
                        key = part.cache_dir, repr([part.location, _vocabulary(config)])
                        size = part.cache_bytes(samples, self.size(config).vocab_size)
                        largest[key] = max(size, largest.get(key, 0))
        folders: Counter[Path] = Counter()
        for (folder, _), size in largest.items():
            folders[folder] += size
        return folders

    def _scoring(self, config: EvalConfig, trained: TrainingConfig, training: Cost) -> Cost:
        """An evaluation is taken to reach the FLOP/s of its model's training."""
        work, recipe = sequences_of(config.eval, trained.data.context), self._recipe(trained)
        tokens = sum(count * length for count, length in work)
        flops = sum(count * self._answering(recipe, config.method.name, n) for count, n in work)
        return Cost(tokens, flops, 0, training.hours * flops / training.flops, training.rate)

    def _recipe(self, config: TrainingConfig) -> str:
        recipe = repr(config.model_dump(exclude={"seed", "out", "optimizer"}))
        self._recipes[recipe] = config
        return recipe


def trainings_of(jobs: list[Job], launcher: Launcher) -> dict[str, TrainingConfig]:
    configs = {job.name: launcher.config(job) for job in jobs}
    return {n: c for n, c in configs.items() if isinstance(c, TrainingConfig) and c.trains}


def longest_trainings(jobs: list[Job], launcher: Launcher) -> list[TrainingConfig]:
    """Return one training for each amount of each data, the longest first.

    A shorter run copies its tokens from a longer one, so that no file is fetched twice.
    """
    distinct = {
        repr([config.data.source_keys(), config.samples, _vocabulary(config)]): config
        for config in trainings_of(jobs, launcher).values()
    }
    return sorted(distinct.values(), key=lambda config: -config.samples * config.data.context)


def parts_of(source: Source, samples: int) -> Iterator[tuple[Source, int]]:
    """Yield the source itself, or a mixture's parts, each with its number of samples."""
    if not source.parts():
        yield source, samples
    for part in source.parts().values():
        yield from parts_of(part.source, round(part.share * samples))


def _vocabulary(config: TrainingConfig) -> object:
    """Return the keys that choose the tokenizer."""
    return config.model_dump(include={"tokenizer", "backbone"})
