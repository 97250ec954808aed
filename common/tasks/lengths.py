"""Refusing a length that is too short, and suggesting one that fits every example."""

from collections.abc import Callable, Mapping

from common.errors import UserError

# Maps a length to the tokens that an example drawn for it needs. A result up to the length means
# that all fit. Examples differ by length, so a larger result is only the next length to try.
Needs = Callable[[int], int]


def require_length(key: str, length: int, tasks: Mapping[str, Needs]) -> None:
    """Refuse `length` if any task needs more, and name a length that suits them all."""

    def needed(length: int) -> int:
        return next((n for needs in tasks.values() if (n := needs(length)) > length), length)

    task = next((name for name, needs in tasks.items() if needs(length) > length), None)
    if task is None:
        return
    shortest = length
    while (more := needed(shortest)) > shortest:
        shortest = more
    while needed(shortest - 1) < shortest:
        shortest -= 1
    raise UserError(
        f"A length of {length} is too short for {task}.",
        f"The shortest that fits is {shortest}: give it as {key}.",
    )
