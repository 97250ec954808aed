"""The description of a subcommand."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from common.base import lazy
from common.base.versions import require_transformers
from common.config.command import CommandConfig


@dataclass(frozen=True)
class Verb:
    """A subcommand, such as `train`.

    Args:
        config: the section that declares its keys.
        function: the `module:name` to call with the config. It is imported only when it runs.
        takes_names: it also takes arguments that are not `key=value`, such as a folder. Its
            function then gets all the arguments and a `Launcher` too.
        with_names: the section to use in the place of `config` if any such name is given.
        uses_models: it needs transformers and torch, which take seconds to import.
    """

    config: type[CommandConfig]
    function: str
    summary: str
    examples: tuple[str, ...]
    sweeps: bool = False
    takes_names: bool = False
    with_names: type[CommandConfig] | None = None
    uses_models: bool = True

    def load(self, in_own_process: bool) -> Callable[..., Any]:
        """Import and return its function."""
        with lazy.importing(for_good=in_own_process):
            if self.uses_models:
                _set_up_models(in_own_process)
            return pkgutil.resolve_name(self.function)


def _set_up_models(in_own_process: bool) -> None:
    require_transformers()
    from transformers.utils.logging import set_tqdm_hook

    from common.base.device import keep_freed_memory

    if in_own_process:
        keep_freed_memory()
    # Hide transformers' progress bars for loading and saving weights, which are quick.
    set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))


STATUS = Verb(
    CommandConfig,
    "common.cli.status:command",
    "show each job below a folder: whether it is alive, its step, loss, speed and time left",
    ("runs/",),
    takes_names=True,
    uses_models=False,
)
