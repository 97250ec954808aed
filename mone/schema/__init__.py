"""The keys of each `mone` subcommand, as typed sections. Nothing here imports torch."""

from mone.schema import methods

__all__ = ["methods"]  # importing it adds its kinds to the `method` section
