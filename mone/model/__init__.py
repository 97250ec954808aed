"""The memory on its frozen backbone, and how it is saved, written and asked."""

from mone.model.network import MoNe, State

__all__ = ["MoNe", "State"]
