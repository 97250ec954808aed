"""The typed config: what each key holds and means. Nothing here imports torch.

    YAML groups + overrides --Hydra--> a plain dict --`Section.parse`--> typed sections

The YAML files hold the values, and the sections everything else. Each command's YAML names its
section in a `# @schema` line. Validation, `--help` and docs/config.md all come from the fields.
"""
