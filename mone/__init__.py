"""MoNe (arXiv 2608.17616): a frozen model that writes a context to a memory and answers from it."""

from typing import TYPE_CHECKING

from common.base import lazy
from common.base.versions import __version__
from common.moved import keep_importable

_HOMES = {
    "Memory": "mone.model.state",
    "Reader": "mone.model.reader",
    "load": "mone.model.loading",
    "run": "mone.cli",
    "results": "common.report.frame",
}
__all__ = ["Memory", "Reader", "__version__", "load", "ops", "results", "run"]

if TYPE_CHECKING:
    from common.report.frame import results
    from mone import ops
    from mone.cli import run
    from mone.model.loading import load
    from mone.model.reader import Reader
    from mone.model.state import Memory
else:

    def __getattr__(name: str) -> object:
        return lazy.attribute(__name__, name, _HOMES, ["Memory", "Reader", "load"])

    def __dir__() -> list[str]:
        return __all__


_ROOMS = {
    "model": "attention backbone decoding loading memory reader settings state",
    "tiny": "pretraining",
    "training": "trainable",
    "verbs": "bench cost evaluate export serving train",
}
keep_importable(
    {f"mone.{name}": f"mone.{room}.{name}" for room in _ROOMS for name in _ROOMS[room].split()}
    | {"mone.commands": "mone.verbs.write_ask"}
)
