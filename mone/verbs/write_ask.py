"""`mone write` and `mone ask`. Each checks its files before it loads the model."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from common.base.atomic import writing
from common.base.device import choose_device
from common.base.files import rereadable
from common.base.hashing import stable_hash
from common.base.terminal import progress_bar, quantity
from common.runs.folder import RunFolder
from common.tasks.questions import read_questions, require_question
from mone.model.loading import load
from mone.model.reader import Reader, characters_in
from mone.model.state import Memory, require_replaceable
from mone.schema.verbs import AskConfig, ReaderConfig, WriteConfig


def open_reader(config: ReaderConfig) -> Reader:
    return load(config.run, choose_device(config.device))


def write(config: WriteConfig) -> None:
    out = Path(config.out).expanduser()
    RunFolder(out.parent).require_writable()
    require_replaceable(out)
    with rereadable(Path(config.context).expanduser()) as context:
        characters_in(context)
        with _only_writer(out):
            earlier = Memory.open(config.memory_file) if config.memory_file else None
            reader = open_reader(config)
            earlier = earlier and reader.adopt(earlier, str(config.memory_file))
            memory = reader.write_file(context, earlier)
            memory.save(out)
    tokens, segments = quantity(memory.tokens, "token"), quantity(memory.segments, "segment")
    print(f"{config.out}: {tokens} in {segments}")


def ask(config: AskConfig) -> None:
    if config.questions:
        questions = read_questions(config.questions)
    else:
        questions = [require_question(config.question or "")]
    memory = Memory.open(config.memory_file)
    reader = open_reader(config)
    memory = reader.adopt(memory, config.memory_file)
    answers = reader.answers(memory, questions, config.max_new_tokens, config.prefix)
    if not config.questions:
        print(*answers)
        return
    with progress_bar("Answering", total=len(questions), unit="question", delay=2) as progress:
        for question, answer in zip(questions, answers, strict=True):
            if sys.stdout.isatty():
                progress.clear()
            row = {"question": question, "answer": answer}
            print(json.dumps(row, ensure_ascii=False), flush=True)
            progress.update()


@contextmanager
def _only_writer(out: Path) -> Iterator[None]:
    """Make writers of one file take turns, so that each adds to what the last one left."""
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out.with_name(f".{stable_hash(ascii(out.name)):x}.lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print(f"Waiting for another `mone write` to {out}", file=sys.stderr)
            lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # a waiting FileLock notices, and makes the file again
            Path(lock.lock_file).unlink()
        lock.release()
