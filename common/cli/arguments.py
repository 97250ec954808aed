"""Reading one argument of a command."""

import os
import re


def is_for_launcher(argument: str) -> bool:
    return argument.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")


def is_setting(argument: str) -> bool:
    """Return whether this is `key=value`, and not a sweep's job folder with such a name."""
    return bool(re.match(r"[+~]*[\w.@][\w.@-]*=", argument)) and not os.path.isdir(argument)  # noqa: PTH112
