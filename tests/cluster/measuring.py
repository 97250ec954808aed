"""Records a rank's host memory, and stops its training after two steps."""

import atexit
import json
import os
import re
from pathlib import Path

import torch

from common.errors import SIGNALLED

STEPS = 2


class MeasuredAdamW(torch.optim.AdamW):
    """Under DDP, Lightning builds the optimizer while it holds the whole checkpoint."""

    steps_taken = 0

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        atexit.register(_write, private_at_start=_megabytes("RssAnon"))

    def step(self, closure=None):
        self.steps_taken += 1
        if self.steps_taken == STEPS:
            SIGNALLED.set()
        return super().step(closure)


def _write(private_at_start):
    sizes = {"private at the start": private_at_start, "peak": _megabytes("VmHWM")}
    Path("{SLURM_JOB_ID}-{SLURM_PROCID}.json".format(**os.environ)).write_text(json.dumps(sizes))


def _megabytes(name):
    kibibytes = re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return round(int(kibibytes) * 1024 / 1e6)
