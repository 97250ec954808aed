"""The modules of a model. A mixer of your own needs only the two that are named here."""

from proteus.layers.parts import Gate
from proteus.layers.recurrent import RecurrentMixer

__all__ = ["Gate", "RecurrentMixer"]
