"""The implementation of each `mone` subcommand."""
