"""What the two benchmarks share: their options, and a table of ratios."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from common.base.measure import race, seconds


def cpu_seconds(function: Callable[[], object], _: torch.device) -> float:
    """Return the process's CPU time, which leaves out what else runs on its core."""
    start = time.process_time()
    function()
    return time.process_time() - start


class Races:
    def __init__(self, description: str | None, names: Sequence[str], rounds: int) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--only", nargs="+", choices=names, default=names)
        parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
        parser.add_argument("--threads", type=int, default=1)
        parser.add_argument("--rounds", type=int, default=rounds)
        self.options = parser.parse_args()
        self.device, self.missed = torch.device(self.options.device), False
        self.on_gpu = self.device.type == "cuda"
        self.has_two_cores = not self.on_gpu and (os.cpu_count() or 1) > 1
        self.timer = seconds if self.on_gpu or self.options.threads > 1 else cpu_seconds
        torch.set_flush_denormal(True)
        torch.set_num_threads(self.options.threads)
        torch.manual_seed(0)
        print("| What | Ours | Other | Ratio |\n|---|---|---|---|")

    def seconds(self, *functions: Callable[[], object]) -> list[float]:
        return race(functions, self.device, self.options.rounds, self.timer)

    def typical_pair(self, ours: Callable[[], object], other: Callable[[], object]) -> list[float]:
        """Return the round with the median ratio, of many.

        For ratios near 1: a shared machine's speed drifts by more than the two differ, so one
        side's best time can be luck.
        """
        ours(), other()  # to warm up
        rounds = []
        for _ in range(10 * self.options.rounds):  # each side goes first as often
            times = [self.timer(function, self.device) for function in (ours, other, other, ours)]
            rounds += [[times[0], times[1]], [times[3], times[2]]]
        return sorted(rounds, key=lambda pair: pair[0] / pair[1])[len(rounds) // 2]

    def on_two_cores_and_one(self, function: Callable[[], object]) -> list[float]:
        """These are times by the wall clock, so both cores must be idle."""

        def with_threads(count: int) -> None:
            torch.set_num_threads(count)
            function()

        sides = partial(with_threads, 2), partial(with_threads, 1)
        times = race(sides, self.device, self.options.rounds)
        torch.set_num_threads(self.options.threads)
        return times

    def faster(
        self, what: str, pair: Iterable[float], least: float | None, unit: str = "s"
    ) -> None:
        ours, peer = pair
        self._row(what, ours, peer, unit, f"{peer / ours:.3g}x as fast")
        if least and peer / ours < least:
            self._miss(f"{what}: expected at least {least}x")

    def costs(self, what: str, pair: Iterable[float], most: float, unit: str = "s") -> None:
        ours, other = pair
        cost = "memory" if unit.endswith("B") else "time"
        self._row(what, ours, other, unit, f"{ours / other:.3g}x the {cost}")
        if ours / other > most:
            self._miss(f"{what}: expected at most {most}x")

    def _row(self, what: str, ours: float, other: float, unit: str, ratio: str) -> None:
        print(f"| {what} | {ours:.4g} {unit} | {other:.4g} {unit} | {ratio} |", flush=True)

    def _miss(self, message: str) -> None:
        print(message, file=sys.stderr)
        self.missed = True
