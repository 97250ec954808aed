"""95% intervals for a mean score."""

import math
from collections.abc import Sequence

import numpy as np

Z = 1.959963984540054
RESAMPLES = 2000


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return Wilson's interval for 0/1 scores, and a seeded bootstrap's for any others."""
    n, mean = len(scores), float(np.mean(scores))
    if set(scores) <= {0.0, 1.0}:
        centre, scale = mean + Z**2 / (2 * n), 1 + Z**2 / n
        half = Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2))
        return max(0.0, min(mean, (centre - half) / scale)), min(
            1.0, max(mean, (centre + half) / scale)
        )
    means = np.random.default_rng(0).choice(scores, (RESAMPLES, n)).mean(1)
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
