"""Proteus (arXiv 2608.16844): recurrent memories whose blocks unlock as the context grows."""

from common.versions import missing_attribute, transformers_fault
from proteus import ops
from proteus.schedule import Schedule, block_mask

__all__ = ["Schedule", "block_mask", "ops"]

# The ops need torch alone. Importing the model registers it with transformers' Auto classes.
if transformers_fault() is None:
    from proteus.cache import ProteusCache
    from proteus.config import ProteusConfig
    from proteus.loading import load
    from proteus.model import ProteusForCausalLM, ProteusModel

    __all__ += ["ProteusCache", "ProteusConfig", "ProteusForCausalLM", "ProteusModel", "load"]
else:

    def __getattr__(name: str) -> object:
        models = ["ProteusCache", "ProteusConfig", "ProteusForCausalLM", "ProteusModel", "load"]
        raise missing_attribute(__name__, name, models)
