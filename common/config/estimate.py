"""The keys that a dry run uses to convert FLOPs into time."""

from typing import Annotated, Literal

from pydantic import Field

from common.base.terminal import duration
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
    gpu: Annotated[Gpu | None, FREE] = None
    """The GPU that `dry_run` assumes when it estimates the time and resolves `auto` settings. Null
    assumes `h100`, but takes a speed that `pilot` has measured on this machine's hardware."""
    mfu: Annotated[Annotated[float, Field(gt=0, le=1)] | None, FREE] = None
    """The fraction of the GPU's peak FLOP/s that `dry_run` assumes. Null uses the speed that
    `pilot` measured where one applies, and otherwise 0.2."""

    @property
    def assumed_gpu(self) -> Gpu:
        return self.gpu or "h100"

    @property
    def assumed_mfu(self) -> float:
        return self.mfu or 0.2

    def gpu_hours(self, flops: float) -> float:
        return flops / (PEAK_FLOPS[self.assumed_gpu] * self.assumed_mfu) / 3600

    def describe_assumption(self) -> str:
        gpu, peak = self.assumed_gpu.upper(), PEAK_FLOPS[self.assumed_gpu] / 1e12
        return f"an assumed MFU of {100 * self.assumed_mfu:g}% of the {gpu}'s {peak:.0f} TFLOP/s"

    def describe_time(self, flops: float, devices: int) -> str:
        hours = self.gpu_hours(flops)
        elapsed = duration(3600 * hours / devices)
        return (
            f"{flops:.2e} FLOPs take {rounded(hours)} GPU hours, or {elapsed} on {devices}, at "
            f"{self.describe_assumption()}. Measure the speed with `pilot`, or "
            "set gpu= and mfu= to your own."
        )


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
