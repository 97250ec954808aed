"""The pool that tokenizes upcoming shards: threads in `train`, and processes in `prepare`."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

# The tokenizer spreads each batch over the cores, and reading, hashing and writing take one.
CORES_PER_WORKER = 4
MOST_THREADS = 7
# Each process holds its own imports, and a download of some gigabytes.
MOST_PROCESSES_BY_DEFAULT = 16


def default_processes() -> int:
    """Return a default based on the cores that the scheduler or container allows."""
    return min(MOST_PROCESSES_BY_DEFAULT, max(1, cpu_count() // CORES_PER_WORKER))


@contextmanager
def pool_of(processes: int) -> Iterator[Executor]:
    """Yield that many processes, or for one, threads in this process. Work left over is dropped."""
    if processes < 2:
        threads = ThreadPoolExecutor(min(MOST_THREADS, default_processes()))
        try:
            yield threads
        finally:
            threads.shutdown(cancel_futures=True)
        return
    environment = {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment["RAYON_NUM_THREADS"] = str(max(1, cpu_count() // processes))
    # A fork would turn the tokenizer's threads off, and `spawn` would run a user's script again.
    pool = ProcessPoolExecutor(
        processes, initializer=_follow, initargs=(os.getpid(),), env=environment
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end with it, also if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
