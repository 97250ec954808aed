"""The keys of each `proteus` verb, as typed sections. Nothing here imports torch."""
