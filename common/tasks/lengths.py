"""Refusing a length that is too short, with one that fits every example."""

from collections.abc import Callable, Mapping

from common.errors import UserError

# A length -> the tokens that some example drawn for it needs, if that is more; else any number
# that is not. Examples are drawn anew for each length, so what one needs is only the next guess.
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
