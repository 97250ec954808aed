"""The linear algebra that the initializations share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.base.device import full_precision
from mone.model.adapters import Adapters

RIDGE = 1e-2  # of the mean eigenvalue
NEWTON_STEPS, FULL_STEPS = 14, 4  # the later ones go half way, or they would circle
MISS_WEIGHT = 3.0  # of another that is too high, beside a wanted one
SPREAD_WEIGHT = 3e-3  # of the others' variance, so that a rare one seldom strays far
TYPICAL, ROWS_AT_ONCE = 2**15, 2**12  # of the others: in a sample, and in float32


def inverse_root(moment: Tensor, ridge: float = RIDGE) -> Tensor:
    values, vectors = torch.linalg.eigh(moment)
    return vectors * (values.clamp(min=0) + ridge * values.mean()).rsqrt() @ vectors.T


def _solve(moment: Tensor, target: Tensor, ridge: float) -> Tensor:
    """Like applying `inverse_root` twice, without the cost of the eigenvectors."""
    damped = moment + ridge * moment.diag().mean() * torch.eye(len(moment)).to(moment)
    return torch.linalg.solve(damped, target)


def orthogonal(rows: int, columns: int) -> Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns, dtype=torch.float64))


def rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def covariance(x: Tensor, y: Tensor | None = None, correction: int = 1) -> Tensor:
    """Of x [N, hidden] with y, or with itself. Once centred, float32 sums are exact enough."""
    x = x.float() - x.float().mean(0)
    y = x if y is None else y.float() - y.float().mean(0)
    with full_precision(x.device):
        return (x.T @ y).double() / (len(x) - correction)


def centred(code: Tensor, x: Tensor) -> Tensor:
    """Give the linear map `code` a mean of zero on x [N, hidden].

    An adapter has no bias to subtract the mean with, so the input's best constant stands in.
    """
    mean = x.mean(0, dtype=torch.float64)
    moment = covariance(x, correction=0) + mean.outer(mean)
    return code - (code @ mean).outer(_solve(moment, mean, 1e-3))


def classifier(wanted: Tensor, others: Tensor) -> Tensor:
    """Return the affine map [hidden + 1] that gives `wanted` 1, and `others` -1 or less.

    Only the hardest of `others` count, so they may be many, and of any floating type.
    """
    wanted, typical = _with_ones(wanted), _with_ones(others[:: 1 + len(others) // TYPICAL])
    fixed = wanted.T @ wanted + SPREAD_WEIGHT * len(wanted) * typical.T.cov(correction=0)
    missed, weight = typical, 1.0
    weights = wanted.new_zeros(wanted.shape[1])
    for step in range(NEWTON_STEPS):  # least squares, over the others that are still too high
        moment, target = fixed + weight * missed.T @ missed, wanted.sum(0) - weight * missed.sum(0)
        best = _solve(moment.double(), target.double(), 1e-5)
        weights = weights.lerp(best.to(weights), 1.0 if step < FULL_STEPS else 0.5)
        scores = torch.cat([x.float() @ weights[:-1] for x in others.split(ROWS_AT_ONCE)])
        too_high = (scores + weights[-1] > -1).nonzero()[:, 0]
        stride = 1 + len(too_high) // TYPICAL
        missed, weight = _with_ones(others[too_high[::stride]]), MISS_WEIGHT * stride
    return weights


def _with_ones(x: Tensor) -> Tensor:
    return F.pad(x.float(), (0, 1), value=1.0)


def set_adapter(adapters: Adapters, name: str, down: Tensor, up: Tensor) -> None:
    """Make an adapter `up` @ `down`. Any further rank keeps LoRA's usual initialization."""
    rank = min(len(down), adapters.down[name].out_features)
    adapters.down[name].weight[:rank] = down[:rank]
    adapters.up[name].weight[:, :rank] = up[:, :rank] / adapters.scale


def principal_components(moment: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return at most `most` principal directions and their deviations, the largest last."""
    variances, directions = torch.linalg.eigh(moment)
    floor = 1e-6 * float(variances[-1])
    return directions[:, -most:], variances[-most:].clamp(min=floor).sqrt()


def canonical_codes(written: Tensor, asking: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the maps [hidden, hidden] under which both [N, hidden] correlate, and how strongly."""
    of_written, of_asking = (inverse_root(covariance(x)) for x in (written, asking))
    cross = of_written @ covariance(written, asking, correction=0) @ of_asking
    left, correlations, right = torch.linalg.svd(cross)
    return left.T @ of_written, right @ of_asking, correlations
