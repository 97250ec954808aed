"""What the commands' messages share: progress bars, and counts in words."""

import os
import sys
from collections.abc import Collection
from typing import Any

from tqdm import tqdm


def progress_bar(label: str, **options: Any) -> "tqdm[Any]":
    """Return a bar that is redrawn rarely if it goes to a log, which keeps every update."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(desc=label, mininterval=interval, maxinterval=60, **options)


def show(text: str) -> None:
    """Print a text that may be too long for its reader."""
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `--help | head` has read enough, and Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def quantity(count: int, noun: str, plural: str = "") -> str:
    """Return a phrase such as `1 step` or `2,000 steps`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quantity_range(counts: Collection[int], noun: str) -> str:
    """Return a phrase such as `20 to 100 examples`, or `quantity`'s if the counts are equal."""
    least, most = min(counts), max(counts)
    return ("" if least == most else f"{least:,} to ") + quantity(most, noun)


def duration(seconds: float) -> str:
    """Return a time in its two largest units, such as `45s`, `3h 05m` or `2d 07h`."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
