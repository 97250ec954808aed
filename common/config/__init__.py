"""The typed config: what each key holds and means. Nothing here imports torch.

A key is one field of a `Section`, with its type, default and help text. Validation, `--help` and
docs/config.md all come from the fields. `common.cli.config` composes and validates a command's
keys once, and the code below it takes the typed sections.
"""
