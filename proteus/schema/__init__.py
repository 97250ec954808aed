"""The keys of each `proteus` subcommand, as typed sections. Nothing here imports torch."""
