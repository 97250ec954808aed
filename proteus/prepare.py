"""`proteus prepare`: fetch and tokenize a run's data on CPUs, ahead of its training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from common.base.terminal import quantity
from common.data.workers import default_processes
from common.errors import STOP_SIGNALS, RunStoppedError
from common.runs.resuming import data_version
from common.tasks.building import build_source
from proteus.schema.training import PrepareConfig
from proteus.tokenizer import tokenizer_of


def command(config: PrepareConfig) -> None:
    data, version = config.data, data_version(config)
    source = build_source(data, version)
    steps = quantity(config.trainer.max_steps, "step")
    needed = f"{steps} of {data.batch_size} x {data.context:,} tokens"
    if config.dry_run:
        verb = "takes" if config.trainer.max_steps == 1 else "take"
        print(f"{needed} {verb} {config.samples * data.context:,} tokens")
        return
    with _stoppable():
        tokenizer = tokenizer_of(config).for_data_version(version)
        workers = config.workers or default_processes()
        fingerprint = source.prepare_ahead(tokenizer, config.samples, workers)
    source.print_plan(config.samples)
    print(f"Ready for {needed}, with the data fingerprint {fingerprint}")


@contextmanager
def _stoppable() -> Iterator[None]:
    """Take any stop signal as Ctrl-C, which no retry of a download catches."""
    stops = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        yield
    except KeyboardInterrupt:
        raise RunStoppedError(
            "Stopped. Run the same command to resume from the last shard."
        ) from None
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
