"""The public functions against their formulas, written here a second time for one head.

Titans' inner gradient comes from autograd.
"""

import pytest
import torch
import torch.nn.functional as F

from common.errors import UserError
from proteus import block_mask, ops
from proteus.contract import Case
from proteus.ops.comba import Comba
from proteus.ops.deltanet import DeltaNet, GatedDeltaNet
from proteus.ops.kda import KDA
from proteus.ops.retnet import RetNet
from proteus.ops.swla import SWLA
from proteus.ops.titans.rule import Titans
from proteus.ops.titans_v1 import TitansV1

LENGTH = 41


def retnet(S, t, k, v, a, **_):
    return a[t] * S + k[t].outer(v[t])


def swla(S, t, k, v, a, window, **_):
    return a[t] * S + sum(w * k[t - j].outer(v[t - j]) for j, w in enumerate(window[t]) if j <= t)


def deltanet(S, t, k, v, beta, **_):
    return S + beta[t] * k[t].outer(v[t] - S.T @ k[t])


def gated_deltanet(S, t, k, v, a, beta, **_):
    return a[t] * S + beta[t] * k[t].outer(v[t] - a[t] * S.T @ k[t])


def kda(S, t, k, v, a, beta, **_):
    erased = torch.eye(len(S)) - beta[t] * k[t].outer(k[t])
    return erased @ a[t].diag() @ S + beta[t] * k[t].outer(v[t])


def comba(S, t, k, v, p, a, beta, **_):
    return a[t] * S + beta[t] * k[t].outer(v[t] - S.T @ p[t])


def one_head(case):
    return {name: tensor[1, :, 1] for name, tensor in case.inputs.items()}


@pytest.mark.parametrize("kernel", ["auto", "torch", "reference"])
@pytest.mark.parametrize(
    ("rule", "formula"),
    [
        (RetNet, retnet),
        (SWLA, swla),
        (DeltaNet, deltanet),
        (GatedDeltaNet, gated_deltanet),
        (KDA, kda),
        (Comba, comba),
    ],
)
def test_matrix_rules(rule, formula, kernel):
    case = Case.draw(rule, LENGTH)
    mask, x = case.mask(30), one_head(case)
    x["a"] = x.get("log_decay", torch.zeros(LENGTH)).exp()
    S, expected = torch.zeros(x["k"].shape[1], x["v"].shape[1], dtype=torch.float64), []
    by_key = [name for name in ("k", "p", "a") if name in x and x[name].ndim == 2]
    for t, rows in enumerate(mask):
        open_part = x | {name: x[name][:, rows] for name in by_key}
        S[rows] = formula(S[rows], t, **open_part)
        expected.append(S[rows].T @ x["q"][t, rows])
    output, _ = getattr(ops, formula.__name__)(**case.inputs, mask=mask, kernel=kernel)
    torch.testing.assert_close(output[1, :, 1], torch.stack(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kernel", ["auto", "torch", "reference"])
@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_titans_v1(chunk, kernel):
    def memory(x, w1, w2, units):
        y = w2.T @ (units * F.silu(w1.T @ x))
        return x + y / (y.square().mean() + 0.01).sqrt()

    case = Case.draw(TitansV1, LENGTH)
    mask, x = case.mask(30), one_head(case)
    W = [case.weights["w1"][1], case.weights["w2"][1]]
    Z, expected = [torch.zeros_like(w) for w in W], []
    for t, units in enumerate(mask):
        if t % chunk == 0:
            anchor = [w.clone().requires_grad_() for w in W]
        loss = (memory(x["k"][t], *anchor, units) - x["v"][t]).square().sum() / 2
        u = torch.autograd.grad(loss, anchor)
        for i, is_open in enumerate((units[None], units[:, None])):
            Z[i] = torch.where(is_open, x["momentum"][t] * Z[i] - x["rate"][t] * u[i], Z[i])
            W[i] = torch.where(is_open, x["log_decay"][t].exp() * W[i] + Z[i], W[i])
        expected.append(memory(x["q"][t], *W, units))
    output, _ = ops.titans_v1(**case.inputs, **case.weights, chunk=chunk, mask=mask, kernel=kernel)
    torch.testing.assert_close(output[1, :, 1], torch.stack(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kernel", ["auto", "torch", "reference"])
@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_titans(chunk, kernel):
    def activations(hidden, units):
        return units * F.silu(hidden) / (0.36 * len(units)) ** 0.5

    def memory(x, w1, w2, units):
        return x + w2.T @ activations(w1.T @ x, units)

    case = Case.draw(Titans, LENGTH)
    mask, x = case.mask(30), one_head(case)
    initial = [case.weights["w1"][1], torch.zeros_like(case.weights["w1"][1].T)]
    W, Z, expected = list(initial), [torch.zeros_like(w) for w in initial], []
    for t, units in enumerate(mask):
        if t % chunk == 0:
            anchor = [w.clone().requires_grad_() for w in W]
        error = memory(x["k"][t], *anchor, units) - x["v"][t]
        u = torch.autograd.grad(error.square().sum() / 2, anchor)
        # For a unit key, the Jacobian's squared norm by w1, and its largest by w2.
        by_w1 = torch.func.jacrev(memory, 1)(x["k"][t], *anchor, units).square().sum()
        by_w2 = activations(anchor[0].T @ x["k"][t], units).square().sum()
        bound = (0.01 + by_w1 + by_w2 + error.square().sum() / 1024).detach()
        momentum, rate = 0.9 * x["momentum"][t], x["rate"][t] * 1.6 / (chunk + 9)
        for i in range(2):
            Z[i] = momentum * Z[i] - (1 - momentum) * rate * u[i] / bound
            W[i] = initial[i] + x["log_decay"][t].exp() * (W[i] - initial[i]) + Z[i]
        expected.append(memory(x["q"][t], *W, units))
    arguments = case.inputs | case.weights
    output, _ = ops.titans(**arguments, chunk=chunk, mask=mask, kernel=kernel)
    torch.testing.assert_close(output[1, :, 1], torch.stack(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize("chunk", [16, 64])
@pytest.mark.parametrize("period", [0, 1, 2], ids=["no momentum", "full", "on and off"])
@pytest.mark.parametrize("size", [1.0, 1000.0])
def test_titans_stores_one_repeated_pair_at_the_highest_rate(chunk, period, size):
    """A chunk of equal tokens adds its steps up, which is the worst case, and nothing decays."""
    generator, length = torch.Generator().manual_seed(0), 8192
    k, v = F.normalize(torch.randn(2, 1, 1, 1, 64, generator=generator), dim=-1)
    k, v = k.expand(1, length, 1, 64), (size * v).expand(1, length, 1, 64).requires_grad_()
    ones, w1 = torch.ones(1, length, 1), torch.randn(1, 64, 256, generator=generator)
    momentum = [0 * ones, ones, ones * (torch.arange(length) // chunk % 2)[:, None]][period]
    output, _ = ops.titans(k, k, v, ones, momentum, 0 * ones, w1, chunk)
    assert (output - v)[0, -1].norm() < 0.01 * size
    assert torch.autograd.grad(output[0, -1].sum(), v)[0].abs().max() < 1


@pytest.mark.parametrize(
    ("rule", "gate", "value"),
    [
        (Comba, "log_decay", -200.0),
        (Comba, "log_decay", 0.0),
        (SWLA, "log_decay", -torch.inf),
        *((Titans, gate, value) for gate in ("rate", "momentum") for value in (0.0, 1.0)),
        (Titans, "log_decay", -200.0),
    ],
)
@pytest.mark.parametrize("fast", ["torch", "cpp"])
def test_gates_at_their_limits(rule, gate, value, fast):
    case = Case.draw(rule, LENGTH)
    case.inputs[gate][:, ::3] = value
    leaves = [x.requires_grad_() for x in case.inputs.values()]
    outputs = [case.run(case.mask(30), kernel=kernel)[0] for kernel in (fast, "reference")]
    results = [(y, torch.autograd.grad(y.sin().sum(), leaves)) for y in outputs]
    torch.testing.assert_close(*results, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("gate", "value"), [("momentum", 0), ("rate", 0), ("log_decay", -200)])
def test_the_gates_of_titans_v1_at_their_limits(gate, value):
    test_gates_at_their_limits(TitansV1, gate, value, "torch")


@pytest.mark.parametrize("value", [0.0, -200.0, -torch.inf])
def test_the_decays_of_kda_at_their_limits(value):
    test_gates_at_their_limits(KDA, "log_decay", value, "torch")


def test_kda_refuses_one_decay_for_a_head():
    with pytest.raises(UserError, match="a decay for each coordinate"):
        ops.kda(**Case.draw(GatedDeltaNet, 6).inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "fla"}, "kernel=fla is not available"),
        ({"mask": block_mask(5, 11, 2, 5)}, r"Give torch.bool \[6, 11\]"),
        ({"beta": torch.zeros(2, 2, 6)}, "shapes disagree"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(UserError, match=message):
        ops.comba(**Case.draw(Comba, 6).inputs | options)
