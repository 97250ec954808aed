"""The keys that a dry run uses to convert FLOPs into time."""

from typing import Annotated, Literal

from pydantic import Field

from common.config.command import CommandConfig
from common.config.fields import FREE

Gpu = Literal["v100", "a100", "h100", "h200", "b200", "l40s", "rtx4090"]
# Vendor peak FLOP/s for dense 16-bit matmuls, for the SXM variant where there are several.
PEAK_FLOPS = {
    "v100": 125e12,
    "a100": 312e12,
    "h100": 989.4e12,
    "h200": 989.4e12,
    "b200": 2250e12,
    "l40s": 362e12,
    "rtx4090": 165.2e12,
}
# In GB, for the larger variant where there are two.
MEMORY = {"v100": 32, "a100": 80, "h100": 80, "h200": 141, "b200": 180, "l40s": 48, "rtx4090": 24}


class Estimated(CommandConfig):
    gpu: Annotated[Gpu, FREE] = "h100"
    """The GPU that `dry_run` assumes when it estimates the time and resolves `auto` settings."""
    mfu: Annotated[float, Field(gt=0, le=1), FREE] = 0.2
    """The fraction of the GPU's peak FLOP/s that `dry_run` assumes. A run on a GPU logs its
    measured `mfu`."""

    def gpu_hours(self, flops: float) -> float:
        return flops / (PEAK_FLOPS[self.gpu] * self.mfu) / 3600

    def describe_time(self, flops: float, devices: int) -> str:
        hours = self.gpu_hours(flops)
        return (
            f"{flops:.2e} FLOPs take {rounded(hours)} GPU hours on the {self.gpu.upper()}, or "
            f"{rounded(hours / 24 / devices)} days on {devices}, at an assumed MFU of "
            f"{100 * self.mfu:g}% of {PEAK_FLOPS[self.gpu] / 1e12:.0f} TFLOP/s. "
            "Set gpu= and mfu= to your own."
        )


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
