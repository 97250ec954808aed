import itertools
import math

import numpy as np
import pytest

from common.eval.intervals import Estimate, estimate, interval, mean_of, over_seeds, paired


def covers(figure, truth):
    return figure.low <= truth <= figure.high


def test_wilson_and_the_bootstrap():
    assert interval([1.0] * 96 + [0.0] * 4) == pytest.approx((0.9016, 0.9843), abs=1e-4)
    # Thirds with a standard error of 1/60.
    assert interval([1 / 3, 2 / 3] * 50) == pytest.approx((0.5 - 0.0327, 0.5 + 0.0327), abs=0.005)


def test_a_perplexity_is_a_ratio_of_sums():
    scores = [[2.0, 1], [3.0, 9]]
    assert estimate("perplexity", scores).value == pytest.approx(math.exp(0.5))
    assert estimate("bits_per_byte", scores).value == pytest.approx(0.5 / math.log(2))


def test_mcnemar_counts_the_disagreements_alone():
    change, p = paired("acc", [0] * 9 + [1] * 1 + [1] * 90, [1] * 9 + [0] * 1 + [1] * 90)
    assert (change.value, p) == pytest.approx((0.08, 2 * 11 / 1024))


@pytest.mark.parametrize("seeds", [3, 5])
def test_with_no_true_effect_the_interval_over_seeds_covers_zero_95_times_in_100(seeds):
    random = np.random.default_rng(0)
    shared = random.normal(1.5, 0.1, (2000, seeds))
    base, other = shared + random.normal(0, 0.01, (2, 2000, seeds))
    assert 0.935 < np.mean([covers(over_seeds(gaps), 0) for gaps in other - base]) < 0.965
    # An effect far below the spread between seeds is found, since they are paired.
    assert np.mean([covers(over_seeds(gaps + 0.08), 0) for gaps in (other - base)[:200]]) < 0.05


@pytest.mark.parametrize("kind", ["acc", "f1", "perplexity"])
def test_and_so_does_the_interval_over_examples(kind):
    random, outcomes = np.random.default_rng(0), []
    for _ in range(300):
        ease = random.uniform(0.2, 0.8, 60)
        scores = {
            "acc": random.random((2, 60)) < ease,
            "f1": ease + random.normal(0, 0.05, (2, 60)),
            "perplexity": np.stack(
                [random.gamma(100 * ease, size=(2, 60)), np.full((2, 60), 50)], 2
            ),
        }
        change, p = paired(kind, *scores[kind])
        outcomes.append((covers(change, 0), p < 0.05))
    covered, false_alarms = np.mean(outcomes, 0)
    assert 0.91 < covered < 0.985 and false_alarms < 0.09


def test_errors_of_an_average_add_in_quadrature():
    mean = mean_of([Estimate(0.5, 0.2, 0.8, 10), Estimate(0.7, 0.3, 1.1, 10)])
    assert mean == pytest.approx((0.6, 0.35, 0.85, 20))


@pytest.mark.parametrize("n", [2, 3, 7])
def test_a_p_value_counts_every_way_to_swap_the_pairs(n):
    random = np.random.default_rng(n)
    first = np.stack([random.uniform(50, 90, n), random.integers(20, 40, n)], 1)
    second = first + [5, 0] * random.uniform(-0.5, 1, (n, 1))

    def gap(swapped):
        a, b = (np.where(np.array(swapped)[:, None] == s, first, second).sum(0) for s in (0, 1))
        return abs(np.exp(b[0] / b[1]) - np.exp(a[0] / a[1]))

    gaps = [gap(swapped) for swapped in itertools.product((0, 1), repeat=n)]
    expected = np.mean(np.array(gaps) >= gaps[0] - 1e-12)
    assert paired("perplexity", first, second)[1] == pytest.approx(expected)
    assert paired("f1", [0.25] * n, [0.5] * n)[1] == pytest.approx(2 / 2**n)
