"""The `report` subcommand. Only a reproduction's folder makes it import torch."""

import os
import pkgutil
from collections.abc import Sequence
from pathlib import Path

from common.base import lazy
from common.base.versions import require_transformers
from common.cli.arguments import is_setting
from common.cli.jobs import Launcher
from common.config.verbs import ReportConfig
from common.errors import UserError
from common.report.writing import Wording, write_report

MANIFEST = "reproduce.json"


def report(
    config: ReportConfig,
    arguments: Sequence[str],
    launcher: Launcher,
    *,
    wording: Wording,
    of_reproduction: str,
) -> list[Path]:
    """Write the report of the folder that `arguments` name.

    Args:
        of_reproduction: the `module:name` to call with a reproduction's folder and `config`.
    """
    folders = [argument for argument in arguments if not is_setting(argument)]
    if len(folders) != 1:
        example = f"Run `{launcher.program} report runs/a [best_over=optimizer.lr]`."
        raise UserError("A report takes one folder.", example)
    root = Path(folders[0]).expanduser()
    if os.path.isfile(root / MANIFEST):  # noqa: PTH113, as Path's raises for a name too long
        with lazy.importing(for_good=not launcher.inline):
            require_transformers()
            write = pkgutil.resolve_name(of_reproduction)
        write(root, config)
    else:
        print(write_report(root, list, config, wording))
    return [root / "report"]
