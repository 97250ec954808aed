"""One thing that a program does."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verb:
    """Args:
    config: the name of its YAML in configs/.
    function: `module:name` of what to call with the config. It is imported only to run.
    reads_arguments: call it instead with the arguments, a `Launcher`, and whether `--cfg` is set.
    """

    config: str
    function: str
    summary: str
    examples: tuple[str, ...]
    sweeps: bool = False
    reads_arguments: bool = False
