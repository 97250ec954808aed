"""Each block layout, under the contract and against a definition of its own."""

import pytest
import torch
import torch.nn.functional as F

from common.errors import UserError
from proteus import contract
from proteus.contract import Case
from proteus.ops.comba import Comba
from proteus.ops.deltanet import DeltaNet, GatedDeltaNet
from proteus.ops.kda import KDA
from proteus.ops.layout import LAYOUTS, PLAIN, BlockLayout
from proteus.ops.retnet import RetNet
from proteus.ops.swla import SWLA
from proteus.ops.titans.rule import Titans
from proteus.ops.titans_v1 import TitansV1

MATRIX_RULES = (Comba, DeltaNet, GatedDeltaNet, RetNet, SWLA)
RULES = (*MATRIX_RULES, Titans)
NEW = [layout for layout in LAYOUTS if layout != PLAIN]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["torch", "cpp"])
@pytest.mark.parametrize("layout", NEW, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_contract(rule, layout, kernel):
    for check in contract.CHECKS:
        check(rule, kernel, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", NEW, ids=str)
def test_the_contract_of_kda_which_has_no_cpp_kernel(layout):
    test_contract(KDA, layout, "torch")


@pytest.mark.parametrize("rule", RULES)
def test_locked_state_is_bit_identical_and_one_block_is_the_base(rule):
    for layout in NEW:
        contract.locked_state_is_bit_identical(rule, "cpp", layout)
        contract.one_block_equals_no_mask(rule, "cpp", layout)


@pytest.mark.parametrize("axis", ["values", "heads"])
@pytest.mark.parametrize("rule", MATRIX_RULES)
def test_a_block_is_a_memory_of_its_own_that_starts_when_it_opens(rule, axis):
    case = Case.draw(rule, 40, fast="cpp", layout=BlockLayout(axis))
    mask = case.mask(horizon=36)
    output, dim = case.run(mask)[0], 2 if axis == "heads" else 3
    for index, first in enumerate((~mask).sum(0).tolist()):
        alone = case.run(kernel="reference", tokens=slice(first, None))[0]
        assert_close(output[:, first:].select(dim, index), alone.select(dim, index))
        assert not output[:, :first].select(dim, index).any()


@pytest.mark.parametrize("rule", MATRIX_RULES)
def test_renormalized_keys_have_unit_length_and_values_their_expected_one(rule):
    case = Case.draw(rule, 40, fast="cpp", layout=BlockLayout("keys", True))
    mask, inputs = case.mask(horizon=36), dict(case.inputs)
    for name in inputs.keys() & {"q", "k", "p"}:
        length = inputs[name].norm(dim=-1, keepdim=True)  # 1, but for Comba's p = b k
        inputs[name] = length * F.normalize(inputs[name] * mask[:, None], dim=-1)
    assert_close(case.run(mask), case.rule(mask, None, "reference", **inputs))

    case.layout = BlockLayout("values", True)
    mask = case.mask(horizon=36)
    v = case.inputs["v"] * (mask / mask.double().mean(-1, keepdim=True).sqrt())[:, None]
    assert_close(case.run(mask), case.rule(None, None, "reference", **case.inputs | {"v": v}))


def titans_by_autograd(case, mask, head):
    """One head of the first row, as docs/models.md defines it."""
    (axis, renormalize), start = case.layout, case.weights["w1"][head]
    (dim, width), outputs = start.shape, []
    initial = weights = anchor = torch.stack([start, torch.zeros_like(start)])
    velocity = torch.zeros_like(weights)
    for t, is_open in enumerate(mask):
        q, k, v, rate, momentum, log_decay = (x[0, t, head] for x in case.inputs.values())
        units = is_open if axis == "keys" else torch.ones(width, dtype=torch.bool)
        values = {"values": is_open, "heads": is_open[head % len(is_open)].expand(dim)}.get(axis)
        values = torch.ones(dim, dtype=torch.bool) if values is None else values
        divisor = units.sum().item() if renormalize else width
        scale = units.double() / (0.36 * divisor) ** 0.5
        if renormalize and axis == "values":
            v = k + (v - k) * (dim / values.sum().item()) ** 0.5
        at = anchor.clone().requires_grad_()
        active = scale * F.silu(hidden := k @ at[0])
        error = values * (k + at[1] @ active - v)
        (slope,) = torch.autograd.grad(active.sum(), hidden, retain_graph=True)
        (u,) = torch.autograd.grad(error.square().sum() / 2, at)
        curvature = active.square().sum() + (slope * anchor[1]).square().sum()
        u = u / (0.01 * width / divisor + curvature + error.square().sum() / 1024).detach()
        velocity = 0.9 * momentum * velocity - (1 - 0.9 * momentum) * 1.6 / 25 * rate * u
        weights = initial + log_decay.exp() * (weights - initial) + velocity
        anchor = anchor if (t + 1) % 16 else weights
        outputs.append(q + values * (weights[1] @ (scale * F.silu(q @ weights[0]))))
    return torch.stack(outputs)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_titans_is_its_definition(layout):
    case = Case.draw(Titans, 50, batch=1, fast="cpp", layout=layout)
    mask = case.mask(horizon=44)
    assert_close(case.run(mask)[0][0, :, 1], titans_by_autograd(case, mask, head=1))


@pytest.mark.parametrize("rule", [Comba, Titans])
@pytest.mark.parametrize("axis", ["values", "heads"])
def test_what_is_open_or_written_cannot_be_locked(rule, axis):
    case = Case.draw(rule, 20, layout=BlockLayout(axis))
    with pytest.raises(UserError, match="locks a coordinate that was open"):
        case.run(case.mask(20).flip(0), kernel="reference")
    with pytest.raises(UserError, match="not as the rule starts it"):
        case.run(case.mask(20), case.run()[1])


def test_titans_v1_has_one_layout():
    case = Case.draw(TitansV1, 20, layout=BlockLayout("values"))
    with pytest.raises(UserError, match="TitansV1 does not take"):
        case.run(case.mask(20))
