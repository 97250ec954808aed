"""The ways in which a command ends early, each printed without a traceback."""

import math
import signal
import threading

# SLURM warns of the time limit with SIGUSR1 under scripts/slurm.sh, and SIGUSR2 under submitit.
_STOP_NAMES = ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
# Set by a stop signal. A run that gets one in its last step finishes, but later jobs do not start.
SIGNALLED = threading.Event()


class UserError(ValueError):
    """Invalid input. The message gives the cause and the fix. Exit status 2."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(f"{cause}\n{fix}".strip())


class RunFailedError(RuntimeError):
    """A run cannot go on, for a reason that its message gives in full. Exit status 1."""


class RunStoppedError(RuntimeError):
    """A signal stopped a run, and it can be resumed. Exit status 143."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in our own message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_text(key: str, value: object) -> str:
    """Return a command's free text, unless it is empty or was not valid UTF-8."""
    text = "" if value is None else str(value)
    if not text:
        raise UserError(f"The {key} is empty.", f'Add {key}="some text".')
    if text.encode(errors="replace").decode() != text:
        raise UserError(f"The {key} is not valid text.", "Give it in UTF-8.")
    return text


def require_number(
    key: str,
    value: object,
    *,
    whole: bool = False,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Refuse `value` unless it is a finite number within the given bounds."""
    if (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and (isinstance(value, int) or (not whole and math.isfinite(value)))
        and (above is None or value > above)
        and (at_least is None or value >= at_least)
        and (at_most is None or value <= at_most)
    ):
        return
    bounds = {"above": above, "at least": at_least, "at most": at_most}
    limits = " and ".join(f"{word} {bound}" for word, bound in bounds.items() if bound is not None)
    kind = "a whole number" if whole else "a number"
    raise UserError(f"{key}={value} is not valid.", f"Give {kind} that is {limits}.")
