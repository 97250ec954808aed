"""Makes a small training last as long as a test needs, without using the CPU."""

import os
import sys
from pathlib import Path

import torch

from common.errors import SIGNALLED

FREE_STEPS = 1  # in each launch


class HeldAdamW(torch.optim.AdamW):
    """Waits for a stop signal while a file in $HOLDS is named after a part of its command."""

    steps_taken = 0

    def step(self, closure=None):
        loss = super().step(closure)
        self.steps_taken += 1
        while self.steps_taken > FREE_STEPS and _is_held() and not SIGNALLED.wait(0.2):
            Path(os.environ["HOLDS"]).with_name("waiting").joinpath(str(os.getpid())).touch()
        return loss


def _is_held():
    return any(hold.name in " ".join(sys.argv) for hold in Path(os.environ["HOLDS"]).iterdir())
