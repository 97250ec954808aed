"""`mone write` and `mone ask`."""

from pathlib import Path

from common.config.values import Values
from common.device import choose_device
from common.run_folder import RunFolder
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
    print(f"{config.out}: {memory.tokens:,} tokens in {memory.segments:,} segments")


def ask(config: AskConfig | Values) -> None:
    config = AskConfig.parse(config)
    reader = open_reader(config)
    memory = reader.load_memory(config.memory_file)
    print(reader.ask(memory, config.question, config.max_new_tokens, config.prefix))
