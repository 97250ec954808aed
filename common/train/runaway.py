"""Noticing a gradient norm that runs away while it is still finite."""

from dataclasses import dataclass

# The loss is a mean over tokens, so a healthy norm is between 0.1 and 100 at any size.
SUSPECT = 1e3
PATIENCE = 10  # steps; clipping absorbs a shorter spike


class DivergedError(RuntimeError):
    """The loss or its gradient is no longer finite, or has run away.

    Args:
        since: the first step at which it was so.
    """

    def __init__(self, message: str, since: int | None = None) -> None:
        super().__init__(message)
        self.since = since


@dataclass
class RunawayWatch:
    """Args:
    limit: the norm that stops a run which stays above it. None never stops one.
    """

    limit: float | None
    suspect_since: int | None = None
    steps_above: int = 0

    def observe(self, norm: float, step: int, steps: int) -> str | None:
        """Return a warning at the first suspect step, and raise if the run is lost."""
        self.steps_above = self.steps_above + 1 if norm > (self.limit or float("inf")) else 0
        if self.steps_above >= min(PATIENCE, steps):
            since = step - self.steps_above + 1
            raise DivergedError(
                f"The gradient norm has run away: it is {norm:.2g} at step {step}, and has been "
                f"above trainer.gradient_norm_limit={self.limit:g} since step {since}.",
                self.suspect_since or since,
            )
        if norm > SUSPECT and self.suspect_since is None:
            self.suspect_since = step
            return f"The gradient norm is {norm:.2g} at step {step}; a healthy one is under 100."
        return None


def general_advice(since: int | None) -> str:
    if since == 1:
        return (
            "No update had been made, so the learning rate is not the cause: the model is unstable "
            "as it starts. Check its settings, and whether a shorter data.context cures it."
        )
    return "Try a lower optimizer.lr or a longer optimizer.warmup, in a new out=."
