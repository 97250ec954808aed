"""From FLOPs to GPU hours and days."""

from common.config.estimate import PEAK_FLOPS, Estimated


def gpu_hours(flops: float, keys: Estimated) -> float:
    return flops / (PEAK_FLOPS[keys.gpu] * keys.mfu) / 3600


def describe_time(flops: float, devices: int, keys: Estimated) -> str:
    hours = gpu_hours(flops, keys)
    return (
        f"{flops:.2e} FLOPs take {rounded(hours)} GPU hours on the {keys.gpu.upper()}, or "
        f"{rounded(hours / 24 / devices)} days on {devices}, at an assumed MFU of "
        f"{100 * keys.mfu:g}% of {PEAK_FLOPS[keys.gpu] / 1e12:.0f} TFLOP/s. "
        "Set gpu= and mfu= to your own."
    )


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
