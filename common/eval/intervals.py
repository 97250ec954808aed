"""Estimates with 95% intervals: over examples, over seeds, and of paired differences."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 2000

# An example's score. For a perplexity it is [nats, the number of tokens, words or bytes].
ExampleScore = float | Sequence[float]


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None
    n: int = 1


def estimate(metric: str, scores: Sequence[ExampleScore]) -> Estimate:
    """Return the mean of plain scores, or the `metric` that follows from the sums of pairs."""
    values = np.asarray(scores, float)
    if values.ndim == 1:
        return Estimate(sum(values.tolist()) / len(values), *interval(values.tolist()), len(values))
    value = float(_statistic(metric, values.mean(0)))
    return _around(value, _statistic(metric, _resampled_means(values)), len(values))


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return Wilson's interval for 0/1 scores, and a seeded bootstrap's for any others."""
    from scipy.stats import binomtest

    mean = sum(scores) / len(scores)
    if set(scores) <= {0.0, 1.0}:
        low, high = map(
            float, binomtest(int(sum(scores)), len(scores)).proportion_ci(0.95, "wilson")
        )
    else:
        low, high = np.quantile(_resampled_means(np.asarray(scores)), [0.025, 0.975]).tolist()
    return min(mean, low), max(mean, high)


def over_seeds(values: Sequence[float]) -> Estimate:
    """Return the mean of one value per run, with Student's interval. One run gives none."""
    from scipy.stats import t

    n, mean = len(values), float(np.mean(values))
    if n < 2:
        return Estimate(mean)
    half = float(t.ppf(0.975, n - 1) * np.std(values, ddof=1) / math.sqrt(n))
    return Estimate(mean, mean - half, mean + half, n)


def mean_of(parts: Sequence[Estimate], weights: Sequence[float] | None = None) -> Estimate:
    """Return the mean of independent estimates, with their errors added in quadrature."""
    weighted = list(zip(weights or [1] * len(parts), parts, strict=True))
    total = sum(weight for weight, _ in weighted)
    value, n = sum(w * p.value for w, p in weighted) / total, sum(part.n for part in parts)
    gaps = [
        (w * (p.value - p.low), w * (p.high - p.value))
        for w, p in weighted
        if p.low is not None and p.high is not None
    ]
    if len(gaps) < len(parts):
        return Estimate(value, n=n)
    below, above = (math.hypot(*side) / total for side in zip(*gaps, strict=True))
    return Estimate(value, value - below, value + above, n)


def paired(
    metric: str, first: Sequence[ExampleScore], second: Sequence[ExampleScore]
) -> tuple[Estimate, float]:
    """Return `second` minus `first` on the same examples, and the p-value of no difference.

    The interval is a paired bootstrap's. The p-value is a permutation test's, which for 0/1 scores
    is McNemar's.
    """
    from scipy.stats import binomtest, permutation_test

    both = np.stack([np.asarray(first, float), np.asarray(second, float)], 1)  # [n, 2, ...]

    def difference(means: NDArray[np.float64]) -> NDArray[np.float64]:
        figures = means if both.ndim == 2 else _statistic(metric, means)
        return figures[..., 1] - figures[..., 0]

    def if_swapped(signs: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        """Return the difference with the two scores of each example whose sign is -1 swapped."""
        half_gaps = (both - both[:, ::-1]) / 2
        return difference(both.mean((0, 1)) + np.tensordot(signs, half_gaps, 1) / len(both))

    resampled = difference(_resampled_means(both))
    if both.ndim == 2 and np.isin(both, (0, 1)).all():
        wins, losses = int((both[:, 1] > both[:, 0]).sum()), int((both[:, 1] < both[:, 0]).sum())
        p = binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    elif len(both) > 1:
        options = {"n_resamples": RESAMPLES, "batch": 100, "permutation_type": "samples"}
        signs = np.ones(len(both))
        p = permutation_test((signs,), if_swapped, rng=np.random.default_rng(0), **options).pvalue
    else:
        p = 1.0
    return _around(float(difference(both.mean(0))), resampled, len(both)), float(p)


def _statistic(metric: str, means: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the perplexity or bits per unit, from `means` [..., 2] of the nats and the units."""
    nats = means[..., 0] / np.maximum(means[..., 1], 1e-12)
    return nats / math.log(2) if metric.startswith("bits") else np.exp(np.minimum(nats, 700))


def _resampled_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """[n, ...] -> [RESAMPLES, ...]"""
    from scipy.stats import bootstrap

    if len(values) == 1:
        return values
    options = {"n_resamples": RESAMPLES, "batch": 100, "method": "percentile"}
    drawn = bootstrap((values,), np.mean, rng=np.random.default_rng(0), **options)
    return np.moveaxis(drawn.bootstrap_distribution, -1, 0)


def _around(value: float, resampled: NDArray[np.float64], n: int) -> Estimate:
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Estimate(value, min(value, low), max(value, high), n)
