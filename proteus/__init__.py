"""Proteus (arXiv 2608.16844): recurrent memories whose blocks unlock as the context grows."""

from importlib import import_module
from typing import TYPE_CHECKING

from common.base import lazy
from common.base.versions import __version__

_OF_MODELS = ["ProteusCache", "ProteusConfig", "ProteusForCausalLM", "ProteusModel"]
_OF_MODELS += ["attach", "load"]
_HOMES = {
    "Schedule": "common.base.schedule",
    "block_mask": "proteus.schedule",
    **dict.fromkeys(["ProteusForCausalLM", "ProteusModel"], "proteus.model"),
    "ProteusCache": "proteus.cache",
    "ProteusConfig": "proteus.config",
    "attach": "proteus.pretrained.attaching",
    "load": "proteus.loading",
    "run": "proteus.cli",
    "results": "common.report.frame",
}
__all__ = [
    "ProteusCache",
    "ProteusConfig",
    "ProteusForCausalLM",
    "ProteusModel",
    "Schedule",
    "__version__",
    "attach",
    "block_mask",
    "load",
    "ops",
    "results",
    "run",
]

if TYPE_CHECKING:
    from common.base.schedule import Schedule
    from common.report.frame import results
    from proteus import ops
    from proteus.cache import ProteusCache
    from proteus.cli import run
    from proteus.config import ProteusConfig
    from proteus.loading import load
    from proteus.model import ProteusForCausalLM, ProteusModel
    from proteus.pretrained.attaching import attach
    from proteus.schedule import block_mask
else:

    def __getattr__(name: str) -> object:
        if name == "results":  # the schema says which keys leave a training unchanged
            import_module("proteus.schema.training")
        return lazy.attribute(__name__, name, _HOMES, _OF_MODELS)

    def __dir__() -> list[str]:
        return __all__


lazy.import_with_transformers("proteus.auto")
