"""Time what a user waits for: each subcommand and each documented Python call.

`startup` times whole commands in new processes. Every other case runs in a copy of this process,
which has the imports already, on a small input and on one ten times as large. Times are the CPU
time of a process and its children, on one thread. It needs Linux.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from verb_cases import Case, Inputs, cases, run
from verb_inputs import MICRO, SCALES, write_inputs

import mone.cli
import proteus.cli
from common.base import lazy
from common.base.cache import cache_folder

MOST_GROWTH = 11  # at ten times the input, with an allowance for noise
LEAST_MB = 20  # less memory than this is within the allocator's noise
# Each command, with the most that it may take in multiples of `import torch`.
STARTING = {
    "proteus status two": 1,
    "proteus report two": 3,
    "proteus generate run=runs/proteus prompt=The": 3,
    f"proteus train {MICRO} dry_run=true": 5,
    "proteus train recipe=paper dry_run=true": 5,
    "mone train recipe=paper dry_run=true": 5,
    "proteus reproduce all scale=paper dry_run=true": 5,
    "mone reproduce all scale=paper dry_run=true": 5,
}
# Libraries that a verb imports only when it needs them, which is start-up too.
IMPORTED_LATE = (
    "datasets",
    "bm25s",
    "sentence_transformers",
    "transformers.trainer",
    "transformers.models.qwen3_5.modeling_qwen3_5",
)


class Usage(NamedTuple):
    seconds: float
    megabytes: float  # the peak of resident memory


def measure(function: Callable[[], object]) -> Usage:
    """Call `function` in a copy of this process, and show its output only if it fails."""
    with tempfile.TemporaryFile("w+") as log:
        if not (child := os.fork()):
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            try:
                function()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        _, status, used = os.wait4(child, 0)
        if status:
            log.seek(0)
            raise ChildProcessError(log.read())
    return Usage(used.ru_utime + used.ru_stime, used.ru_maxrss / 1e3)


def in_turn(rounds: int, *functions: Callable[[], object]) -> list[Usage]:
    """Return each function's median usage. A later one may read what the first wrote to `out`."""
    usages = []
    for _ in range(rounds):
        shutil.rmtree("out", ignore_errors=True)
        usages.append(list(map(measure, functions)))
    by_function = zip(*usages, strict=True)
    return [Usage(*map(median, zip(*own, strict=True))) for own in by_function]


def python(*arguments: str) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *arguments], check=True)


def startup(rounds: int) -> list[str]:
    """Print a table, and return the targets that were missed."""
    print("| Command | Seconds | `import torch` | Ratio |\n|---|---|---|---|", flush=True)
    missed = []
    for line, most in STARTING.items():
        ours, unit = in_turn(rounds, python("-m", *line.split()), python("-c", "import torch"))
        ratio = ours.seconds / unit.seconds
        print(f"| `{line}` | {ours.seconds:.2f} | {unit.seconds:.2f} | {ratio:.1f}x |", flush=True)
        missed += [f"{line}: expected at most {most}x"] * (ratio > most)
    train = f"proteus train {MICRO} out=out"
    sweep, job, work = in_turn(
        rounds,
        python("-m", *f"{train}/sweep -m seed=0,1,2,3,4,5".split()),
        python("-m", *f"{train}/job".split()),
        partial(run, f"{train}/work"),
    )
    starts = (sweep.seconds - 6 * work.seconds) / (job.seconds - work.seconds)
    print(
        f"\nSix jobs take {sweep.seconds:.2f} s. One takes {job.seconds:.2f} s, and "
        f"{work.seconds:.2f} s without start-up, so the sweep pays for {starts:.1f} start-ups.\n",
        flush=True,
    )
    return missed + ["A sweep: expected one start-up"] * (starts > 1.5)


def growth(sized: dict[str, tuple[Case, Case]], rounds: int) -> list[str]:
    """Print a table and the largest gaps, and return the cases that grow faster than their job."""
    print("| Case | Ten times the | Seconds | Further MB | Peer or floor | Its seconds | Speed |")
    print("|---|---|---|---|---|---|---|", flush=True)
    idle, missed, gaps = measure(lambda: None), [], {}
    for name, pair in sized.items():
        try:
            small, large = (in_turn(rounds, *case.sides()) for case in pair)
        except ChildProcessError as error:
            missed.append(f"{name} failed:\n{error}")
            continue
        seconds = [usages[0].seconds for usages in (small, large)]
        memory = [usages[0].megabytes - idle.megabytes for usages in (small, large)]
        row = [f"`{name}`", pair[0].job, "{:.2f}, {:.2f}".format(*seconds)]
        row += ["{:.0f}, {:.0f}".format(*memory), pair[0].peer, "", ""]
        if pair[0].theirs:
            gaps[name] = large[0].seconds - large[1].seconds
            row[-2] = f"{small[1].seconds:.2f}, {large[1].seconds:.2f}"
            row[-1] = f"{large[1].seconds / large[0].seconds:.2f}x"
        print(f"| {' | '.join(row)} |", flush=True)
        if seconds[1] > MOST_GROWTH * seconds[0]:
            missed.append(f"{name}: its time grows faster than its job")
        if memory[1] > MOST_GROWTH * max(memory[0], LEAST_MB):
            missed.append(f"{name}: its memory grows faster than its job")
    worst = sorted(gaps, key=gaps.__getitem__, reverse=True)[:5]
    print("\nThe largest gaps:", ", ".join(f"`{name}` {gaps[name]:.2f} s" for name in worst))
    return missed


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the cases' names")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keep the inputs here, for later passes")
    for name, default in Inputs()._asdict().items():
        parser.add_argument(f"--{name}", default=default, help="an absolute path, or a Hub id")
    return parser.parse_args()


def prepare_process() -> None:
    """Use one thread and a cache in the working directory, and import all that the cases use."""
    kernels, cache = cache_folder() / "kernels", Path("cache").absolute()
    if not cache.exists():
        kernels.mkdir(parents=True, exist_ok=True)
        cache.mkdir()
        (cache / "kernels").symlink_to(kernels)
    os.environ |= {"OMP_NUM_THREADS": "1", "PROTEUS_MONE_CACHE": str(cache)}
    torch.set_num_threads(1)
    with lazy.importing(for_good=True):
        for verb in (*proteus.cli.PROGRAM.verbs.values(), *mone.cli.PROGRAM.verbs.values()):
            verb.load(in_own_process=True)
        for module in IMPORTED_LATE:
            import_module(module)


def main() -> None:
    options = parse()
    inputs = Inputs(*(getattr(options, name) for name in Inputs._fields))
    small, large = (cases(scale, inputs) for scale in SCALES)
    names = [name for name in ("startup", *small) if any(part in name for part in options.only)]
    if not names:
        sys.exit(f"No case matches. They are: startup, {', '.join(small)}.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        with chdir(folder):
            prepare_process()
            if not Path("memory.safetensors").exists():  # which is written last
                measure(write_inputs)
            missed = startup(options.rounds) if "startup" in names else []
            if sized := {name: (small[name], large[name]) for name in names if name in small}:
                missed += growth(sized, options.rounds)
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
