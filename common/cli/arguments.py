"""Reading one argument of a command."""

import os
import re


def is_for_launcher(argument: str) -> bool:
    return argument.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")


def is_setting(argument: str) -> bool:
    """The folder of a sweep's job is also named like a key and its value."""
    return bool(re.match(r"[+~]*[\w.@]+=", argument)) and not os.path.isdir(argument)  # noqa: PTH112
