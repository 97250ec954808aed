"""MoNe (arXiv 2608.17616): a frozen model that writes a context to a memory and answers from it."""

from importlib import import_module
from typing import TYPE_CHECKING

from common.base import lazy
from common.base.versions import __version__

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
        if name == "results":  # the schema says which keys leave a training unchanged
            import_module("mone.schema.training")
        return lazy.attribute(__name__, name, _HOMES, ["Memory", "Reader", "load"])

    def __dir__() -> list[str]:
        return __all__
