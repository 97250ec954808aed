"""Detecting an exploding gradient norm while it is still finite."""

from dataclasses import dataclass

# The loss is a mean over tokens, so a healthy norm stays far below this as a model grows.
SUSPECT = 1e3
PATIENCE = 10  # steps; clipping absorbs a shorter spike


class DivergedError(RuntimeError):
    """The loss or its gradient is no longer finite, or the gradient has exploded.

    Args:
        since: the first step at which that happened.
    """

    def __init__(self, message: str, since: int | None = None) -> None:
        super().__init__(message)
        self.since = since


@dataclass
class RunawayWatch:
    """Watches the gradient norm for a sustained explosion.

    Args:
        limit: the run stops if the norm stays above this. None disables the check.
    """

    limit: float | None
    suspect_since: int | None = None
    steps_above: int = 0

    def observe(self, norm: float, step: int, steps: int) -> str | None:
        """Return a warning at the first suspect step, and raise if the run has diverged."""
        self.steps_above = self.steps_above + 1 if norm > (self.limit or float("inf")) else 0
        if self.steps_above >= min(PATIENCE, steps):
            since = step - self.steps_above + 1
            raise DivergedError(
                f"The gradient norm has exploded: it is {norm:.2g} at step {step}, and has been "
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
            "at initialization. Check its settings, and try a shorter data.context."
        )
    return "Try a lower optimizer.lr or a longer optimizer.warmup, in a new out=."
