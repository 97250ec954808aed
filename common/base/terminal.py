"""What the commands' messages share: progress bars, and counts in words."""

import sys
from collections.abc import Collection
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, **options: Any) -> "tqdm[Any]":
    """Return a bar that is redrawn rarely if it goes to a log, which keeps every update."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(desc=label, mininterval=interval, maxinterval=60, **options)


def quantity(count: int, noun: str, plural: str = "") -> str:
    """Return a phrase such as `1 step` or `2,000 steps`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quantity_range(counts: Collection[int], noun: str) -> str:
    """Return a phrase such as `20 to 100 examples`, or `quantity`'s if the counts are equal."""
    least, most = min(counts), max(counts)
    return ("" if least == most else f"{least:,} to ") + quantity(most, noun)
