"""Where tokens, tiny backbones and compiled kernels are kept between runs."""

import os
from pathlib import Path


def cache_folder(chosen: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "proteus-mone"
    return Path(chosen or os.environ.get("PROTEUS_MONE_CACHE") or default).expanduser()
