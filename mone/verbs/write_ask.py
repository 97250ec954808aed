"""`mone write` and `mone ask`. Each checks its files before it loads the model."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from common.base.atomic import writing
from common.base.device import choose_device
from common.base.files import rereadable
from common.base.hashing import stable_hash
from common.base.terminal import progress_bar, quantity
from common.data.documents import read_text
from common.errors import UserError
from common.runs.folder import RunFolder
from common.tasks.example import Question
from common.tasks.qa_rows import LONGEST
from common.tasks.questions import as_trained, read_questions, require_question
from mone.model.backbone import window_of
from mone.model.loading import load
from mone.model.reader import Reader, characters_in
from mone.model.state import Memory, require_replaceable
from mone.schema.methods import FromMemory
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
    is_mone = isinstance(config.method, FromMemory)
    answers = (_from_memory if is_mone else _from_text)(config, questions)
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


def _from_memory(config: AskConfig, questions: list[str]) -> Iterator[str]:
    with ExitStack() as files:
        if config.context:
            context = files.enter_context(rereadable(Path(config.context).expanduser()))
            characters_in(context)
        memory = Memory.open(config.memory_file) if config.memory_file else None
        reader = open_reader(config)
        memory = memory and reader.adopt(memory, str(config.memory_file))
        if config.context:
            _worded(config, reader, questions)  # so that none is refused after the long work
            memory = reader.write_file(context, memory)
    assert memory is not None
    return reader.answers(memory, questions, config.max_new_tokens, config.prefix)


def _from_text(config: AskConfig, questions: list[str]) -> Iterator[str]:
    # These import all of the evaluation, which a memory's answers need not wait for.
    from common.eval.command import require_encoder
    from mone.methods import open_method

    name = config.method.name
    with rereadable(Path(str(config.context)).expanduser()) as context:
        if characters_in(context) > LONGEST["context"]:
            raise UserError(
                f"{config.context} has over {LONGEST['context']:,} characters, and method={name} "
                "holds its whole text.",
                "Shorten it, or use method=mone, which streams it.",
            )
        text = "".join(read_text(context))
    require_encoder(config.method)
    reader = open_reader(config)
    method, asked = open_method(config, reader), _worded(config, reader, questions)
    if config.method.target in ("icl", "lora"):
        longest = max(len(method.prompts.after_shared_start(question)) for question in asked)
        tokens = len(method.prompts.shared_start(text)) + longest
        if tokens > (window := window_of(reader.model.backbone)):
            raise UserError(
                f"The prompt of method={name} has {tokens:,} tokens; the backbone's window is "
                f"{window:,}.",
                "Shorten the text, or use method=bm25, rag or mone.",
            )
    return map(method.serve(text, config.max_new_tokens), asked)


def _worded(config: AskConfig, reader: Reader, questions: list[str]) -> list[Question]:
    """Return the questions as the run was trained on them, unless one is too long."""
    prefixes = reader.question_prefix, reader.answer_prefix
    asked = [as_trained(text, config.prefix, prefixes, reader.trained_on) for text in questions]
    for question in asked:
        reader.require_short(reader.prompts.question(question.text, question.prefix))
    return asked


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
