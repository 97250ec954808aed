"""MoNe (arXiv 2608.17616): a frozen model that writes a context once, and answers without it."""

from common.moved import keep_importable
from common.versions import missing_attribute, transformers_fault
from mone import ops

__all__ = ["ops"]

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

# The ops need torch alone.
if transformers_fault() is None:
    from mone.model.loading import load
    from mone.model.reader import Reader
    from mone.model.state import Memory

    __all__ += ["Memory", "Reader", "load"]
else:

    def __getattr__(name: str) -> object:
        models = ["Memory", "Reader", "load"]
        raise missing_attribute(__name__, name, models)
