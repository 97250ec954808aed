"""Proteus (arXiv 2608.16844): recurrent memories whose blocks unlock as the context grows."""

from importlib.util import find_spec

from proteus import ops
from proteus.schedule import Schedule, block_mask

__all__ = ["Schedule", "block_mask", "ops"]

# The ops need torch alone. Importing the model registers it with transformers' Auto classes.
if find_spec("transformers") is not None:
    from proteus.cache import ProteusCache
    from proteus.config import ProteusConfig
    from proteus.loading import load
    from proteus.model import ProteusForCausalLM, ProteusModel

    __all__ += ["ProteusCache", "ProteusConfig", "ProteusForCausalLM", "ProteusModel", "load"]
