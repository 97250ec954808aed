"""The description of a subcommand."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verb:
    """A subcommand, such as `train`.

    Args:
        config: the name of its YAML file in configs/.
        function: the `module:name` to call with the config. It is imported only when it runs.
        reads_arguments: call it instead with the arguments, a `Launcher`, and whether `--cfg`
            is set.
    """

    config: str
    function: str
    summary: str
    examples: tuple[str, ...]
    sweeps: bool = False
    reads_arguments: bool = False
