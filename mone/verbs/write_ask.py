"""`mone write` and `mone ask`."""

from pathlib import Path
from typing import Any

from common.device import choose_device
from common.errors import UserError, require_text
from common.limits import require_limits
from common.run_folder import RunFolder
from mone.model.loading import load
from mone.model.reader import Reader
from mone.model.state import require_replaceable


def open_reader(config: dict[str, Any]) -> Reader:
    _require(config, run="the out= of a `mone train`")
    return load(config["run"], choose_device(config["device"]))


def write(config: dict[str, Any]) -> None:
    _require(config, context="a text file", out="a memory file to make")
    out = Path(config["out"]).expanduser()
    RunFolder(out.parent).require_writable()
    require_replaceable(out)
    reader = open_reader(config)
    earlier = reader.load_memory(config["memory_file"]) if config["memory_file"] else None
    memory = reader.write_file(config["context"], earlier)
    memory.save(out)
    print(f"{config['out']}: {memory.tokens:,} tokens in {memory.segments:,} segments")


def ask(config: dict[str, Any]) -> None:
    require_limits(config)
    _require(config, memory_file="a file from `mone write`")
    question = require_text("question", config["question"])
    prefix = config["prefix"] and require_text("prefix", config["prefix"])
    reader = open_reader(config)
    memory = reader.load_memory(config["memory_file"])
    print(reader.ask(memory, question, config["max_new_tokens"], prefix))


def _require(config: dict[str, Any], **meanings: str) -> None:
    for key, meaning in meanings.items():
        if config[key] is None:
            raise UserError(f"No {key} is given.", f"Add {key}=<{meaning}>.")
