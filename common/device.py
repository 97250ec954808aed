"""The `device` key of the commands that run a trained model."""

import torch

from common.errors import UserError, first_line


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UserError(
            f"device={name} is not available: {first_line(error)}.", "Use device=cpu."
        ) from None
