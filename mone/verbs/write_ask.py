"""`mone write` and `mone ask`."""

import json
from pathlib import Path

from common.config.values import Values
from common.data.documents import READERS, kind_of, read_text
from common.device import choose_device
from common.errors import UserError
from common.files import rereadable
from common.run_folder import RunFolder
from common.terminal import quantity
from mone.model.loading import load
from mone.model.reader import Reader
from mone.model.state import require_replaceable
from mone.schema.verbs import AskConfig, ReaderConfig, WriteConfig


def open_reader(config: ReaderConfig | Values) -> Reader:
    config = ReaderConfig.view(config)
    return load(config.run, choose_device(config.device))


def write(config: WriteConfig | Values) -> None:
    config = WriteConfig.parse(config)
    out = Path(config.out).expanduser()
    RunFolder(out.parent).require_writable()
    require_replaceable(out)
    reader = open_reader(config)
    earlier = reader.load_memory(config.memory_file) if config.memory_file else None
    memory = reader.write_file(config.context, earlier)
    memory.save(out)
    tokens, segments = quantity(memory.tokens, "token"), quantity(memory.segments, "segment")
    print(f"{config.out}: {tokens} in {segments}")


def ask(config: AskConfig | Values) -> None:
    config = AskConfig.parse(config)
    questions = _read_questions(config.questions) if config.questions else [config.question or ""]
    reader = open_reader(config)
    memory = reader.load_memory(config.memory_file)
    answers = reader.ask(memory, questions, config.max_new_tokens, config.prefix)
    for question, answer in zip(questions, answers, strict=True):
        row = {"question": question, "answer": answer}
        print(json.dumps(row, ensure_ascii=False) if config.questions else answer)


def _read_questions(location: str) -> list[str]:
    path = Path(location).expanduser()
    if kind_of(path) in READERS:
        raise UserError(
            f"{location} holds rows, and questions= takes plain text.",
            "Put one question on each line of a .txt file, or score rows with `mone eval eval=qa`.",
        )
    with rereadable(path) as file:
        lines = "".join(read_text(file)).split("\n")
    if not (questions := [line.strip() for line in lines if line.strip()]):
        raise UserError(f"{location} holds no question.", "Put one on each line.")
    return questions
