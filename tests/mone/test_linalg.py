"""The initializations' float32 sums, against float64 definitions, on inputs with a huge mean."""

import torch

from mone.training.init.linalg import canonical_codes, centred, covariance, inverse_root


def activations(seed):
    x = torch.randn(4096, 32, generator=torch.Generator().manual_seed(seed))
    return x + 1000 * (torch.arange(32) == 3)


def test_a_covariance_survives_a_mean_of_a_thousand_deviations_and_autocast():
    x = activations(0)
    with torch.autocast("cpu"):
        torch.testing.assert_close(covariance(x), x.double().T.cov(), rtol=0, atol=1e-5)


def test_a_code_is_centred_by_the_ridge_estimate_of_a_constant():
    x, code = activations(0), activations(1)[:5].double()
    exact = x.double()
    root, mean = inverse_root(exact.T @ exact / len(x), 1e-3), exact.mean(0)
    expected = code - (code @ mean).outer(root @ root @ mean)
    torch.testing.assert_close(centred(code, x), expected, rtol=0, atol=1e-5)


def test_canonical_codes_correlate_pair_by_pair_as_strongly_as_they_say():
    written = activations(0)
    asking = written.flip(1) * torch.linspace(0, 2, 32) + activations(1)
    of_written, of_asking, correlations = canonical_codes(written, asking)
    codes = torch.cat([written.double() @ of_written.T, asking.double() @ of_asking.T], 1)
    cross = codes.T.cov(correction=0)[:32, 32:]
    torch.testing.assert_close(cross, correlations.diag(), rtol=0, atol=1e-5)
    assert correlations[0] > 0.85 and correlations[-1] < 0.1
