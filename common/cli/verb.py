"""The description of a subcommand."""

from dataclasses import dataclass

from common.config.command import CommandConfig


@dataclass(frozen=True)
class Verb:
    """A subcommand, such as `train`.

    Args:
        config: the section that declares its keys.
        function: the `module:name` to call with the config. It is imported only when it runs.
        reads_arguments: call it instead with the arguments, a `Launcher`, and whether `--cfg`
            is set.
    """

    config: type[CommandConfig]
    function: str
    summary: str
    examples: tuple[str, ...]
    sweeps: bool = False
    reads_arguments: bool = False
