"""Reading one argument of a command."""


def is_for_launcher(argument: str) -> bool:
    return argument.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))


def key_of(argument: str) -> str:
    return argument.partition("=")[0].lstrip("+")
