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
from proteus.ops.retnet import RetNet
from proteus.ops.swla import SWLA
from proteus.ops.titans import Titans

LENGTH = 41


def retnet(S, t, k, v, a, **_):
    return a[t] * S + k[t].outer(v[t])


def swla(S, t, k, v, a, window, **_):
    return a[t] * S + sum(w * k[t - j].outer(v[t - j]) for j, w in enumerate(window[t]) if j <= t)


def deltanet(S, t, k, v, beta, **_):
    return S + beta[t] * k[t].outer(v[t] - S.T @ k[t])


def gated_deltanet(S, t, k, v, a, beta, **_):
    return a[t] * S + beta[t] * k[t].outer(v[t] - a[t] * S.T @ k[t])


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
        (Comba, comba),
    ],
)
def test_matrix_rules(rule, formula, kernel):
    case = Case.draw(rule, LENGTH)
    mask, x = case.mask(30), one_head(case)
    x["a"] = x.get("log_decay", torch.zeros(LENGTH)).exp()
    S, expected = torch.zeros(x["k"].shape[1], x["v"].shape[1], dtype=torch.float64), []
    for t, rows in enumerate(mask):
        open_part = x | {name: x[name][:, rows] for name in ("k", "p") if name in x}
        S[rows] = formula(S[rows], t, **open_part)
        expected.append(S[rows].T @ x["q"][t, rows])
    output, _ = getattr(ops, formula.__name__)(**case.inputs, mask=mask, kernel=kernel)
    torch.testing.assert_close(output[1, :, 1], torch.stack(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kernel", ["auto", "torch", "reference"])
@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_titans(chunk, kernel):
    def memory(x, w1, w2, units):
        y = w2.T @ (units * F.silu(w1.T @ x))
        return x + y / (y.square().mean() + 0.01).sqrt()

    case = Case.draw(Titans, LENGTH)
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
    output, _ = ops.titans(**case.inputs, **case.weights, chunk=chunk, mask=mask, kernel=kernel)
    torch.testing.assert_close(output[1, :, 1], torch.stack(expected), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("rule", "gate", "value"),
    [
        (Comba, "log_decay", -200.0),
        (Comba, "log_decay", 0.0),
        (SWLA, "log_decay", -torch.inf),
        (Titans, "momentum", 0.0),
        (Titans, "rate", 0.0),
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
