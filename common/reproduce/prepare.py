"""`prepare`: fetch and tokenize all that a training or a target needs, so that it runs offline."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import is_offline_mode

from common.base.terminal import quantity
from common.cli.jobs import Launcher
from common.config.training import TrainingConfig
from common.config.verbs import ReproduceConfig
from common.data.hub import Download
from common.data.source import Source
from common.data.tokenizer import Tokenizer
from common.data.workers import default_processes
from common.errors import STOP_SIGNALS, RunStoppedError, UserError
from common.reproduce.costs import longest_trainings
from common.reproduce.downloads import downloads_of
from common.reproduce.dry_run import in_bytes
from common.reproduce.manifest import note_choice
from common.reproduce.plan import Paper
from common.reproduce.request import Reproduction, require_no_launcher, training_job
from common.runs.resuming import data_version


def run_prepare(
    paper: Paper,
    config: TrainingConfig | ReproduceConfig,
    arguments: Sequence[str],
    launcher: Launcher,
) -> list[Path]:
    require_no_launcher("prepare", launcher)
    if isinstance(config, TrainingConfig):
        jobs = [training_job(config, arguments, launcher)]
    else:
        request = Reproduction(paper, config, arguments, launcher)
        request.print_choice()
        jobs = request.jobs()
        if request.choice and not config.dry_run:
            note_choice(request.plan(), request.choice)
    downloads = downloads_of(paper, jobs, launcher)
    with stoppable("Run the same command to resume from the last shard."):
        _list(downloads)
        for download in () if config.dry_run else downloads:
            download.fetch()
        workers = getattr(config, "workers", None) or default_processes()
        for training in longest_trainings(jobs, launcher):
            print(
                _describe_need(training) if config.dry_run else _prepare(paper, training, workers)
            )
    return []


def open_data(paper: Paper, config: TrainingConfig) -> tuple[Source, Tokenizer]:
    version = data_version(config)
    source = paper.build_source(config.data, version)
    return source, paper.load_tokenizer(config).for_data_version(version)


def _list(downloads: list[Download]) -> None:
    """A size that the Hub does not give is no failure, as the download may be cached."""
    sizes = []
    for download in downloads:
        try:
            size = None if is_offline_mode() else download.size()
        except UserError as error:
            size = None
            print(error, file=sys.stderr)
        sizes.append(size)
        print(f"{'unknown' if size is None else in_bytes(size):>9}  {download.name}", flush=True)
    if len(downloads) > 1 and None not in sizes:
        print(f"{in_bytes(sum(filter(None, sizes))):>9}  in {len(downloads)} downloads", flush=True)


def _prepare(paper: Paper, config: TrainingConfig, workers: int) -> str:
    source, tokenizer = open_data(paper, config)
    fingerprint = source.prepare_ahead(tokenizer, config.samples, workers)
    source.print_plan(config.samples)
    return f"Ready for {_steps(config)}, with the data fingerprint {fingerprint}"


def _describe_need(config: TrainingConfig) -> str:
    verb = "takes" if config.trainer.max_steps == 1 else "take"
    return f"{_steps(config)} {verb} {config.samples * config.data.context:,} tokens"


def _steps(config: TrainingConfig) -> str:
    steps = quantity(config.trainer.max_steps, "step")
    return f"{steps} of {config.data.batch_size} x {config.data.context:,} tokens"


@contextmanager
def stoppable(advice: str) -> Iterator[None]:
    """Take any stop signal as Ctrl-C, which no retry of a download catches."""
    stops = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    before = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
    try:
        yield
    except KeyboardInterrupt:
        raise RunStoppedError(f"Stopped. {advice}") from None
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
