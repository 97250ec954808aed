"""What the commands' messages share: progress bars, and counts in words."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, **options: Any) -> "tqdm[Any]":
    """Return a bar that is redrawn rarely if it goes to a log, which keeps every update."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(desc=label, mininterval=interval, maxinterval=60, **options)


def quantity(count: int, noun: str, plural: str = "") -> str:
    """Return a phrase such as `1 step` or `2,000 steps`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
