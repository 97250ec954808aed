"""Whatever an op is given, it returns the reference's result or refuses."""

import random
from collections import Counter

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad

import mone
from common.errors import UserError
from proteus.contract import Case
from proteus.ops.comba import Comba
from proteus.ops.kernels import WIDEST_HEAD
from proteus.ops.retnet import retnet
from proteus.ops.state import map_state, state_tensors
from tests.proteus.ops.test_contract import IN_CPP, RULES


def any_axis(x, rng):
    return rng.randrange(x.ndim)


def resized(x, rng, size):
    axis = any_axis(x, rng)
    return x.index_select(axis, torch.arange(size(x.shape[axis])) % x.shape[axis])


# These keep a call valid.
HARMLESS = [
    lambda x, _: x.permute(*reversed(range(x.ndim))).contiguous().permute(*reversed(range(x.ndim))),
    lambda x, _: torch.stack([x, x], -1)[..., 1],
    lambda x, _: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),  # not aligned
    lambda x, _: x[:1].expand_as(x),
    lambda x, _: (-x)._neg_view() if x.is_floating_point() else x,
]
CHANGES = [
    *HARMLESS,
    lambda x, rng: x.unsqueeze(rng.randint(0, x.ndim)),
    lambda x, _: torch.stack([x, x], -1),
    lambda x, rng: x.select(any_axis(x, rng), 0),
    lambda x, rng: x.transpose(any_axis(x, rng), any_axis(x, rng)),
    lambda x, rng: x.flip(any_axis(x, rng)),
    lambda x, rng: resized(x, rng, rng.choice([lambda n: 0, lambda n: 1, lambda n: n + 1])),
    lambda x, rng: x.to(rng.choice([torch.bfloat16, torch.float16, torch.float32])),
    lambda x, rng: x.to(rng.choice([torch.complex64, torch.int64, torch.bool])),
    lambda x, _: x.to("meta"),
    lambda x, _: x.to_sparse(),
    lambda x, _: x.numpy(),
    lambda x, _: x[..., :1].sum(),
]


def call(rule, arguments, kernel):
    weights, inputs, mask, state = arguments
    return rule(**weights)(mask, state, kernel, **inputs)


def changed_arguments(rule, rng, lengths):
    case = Case.draw(rule, 60, seed=rng.randrange(4))
    seen, length = rng.choice([0, 0, 5, 16]), rng.choice(lengths)
    mask = rng.choice([None, case.mask(70), torch.stack([case.mask(40), case.mask(70)])])
    state = case.run(mask, tokens=slice(seen))[1] if seen else None
    tokens = slice(seen, seen + length)
    inputs = {name: x[:, tokens].contiguous() for name, x in case.inputs.items()}
    mask = None if mask is None else mask[..., tokens, :]
    if mask is not None and rng.random() < 0.2:  # one that locks what the state has written
        mask = rng.choice([mask.flip(-1), torch.rand(mask.shape) < 0.9])
    tensors = [*case.weights.values(), *inputs.values(), *state_tensors((mask, state))]
    victim, change = rng.choice(tensors), rng.choice(CHANGES)

    def apply(x):
        return change(x, rng) if x is victim else x

    named = ({name: apply(x) for name, x in part.items()} for part in (case.weights, inputs))
    return *named, *map_state(apply, (mask, state))


@pytest.mark.filterwarnings("ignore:.*(complex|imaginary)")
@pytest.mark.parametrize("is_decoding", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_any_arguments_give_the_references_result_or_a_refusal(rule, is_decoding):
    rng, outcomes = random.Random(rule.__name__), Counter()
    torch.manual_seed(0)
    for _ in range(120):
        arguments = changed_arguments(rule, rng, [1] if is_decoding else [1, 2, 16, 33, 44])
        for kernel in ("cpp" if rule in IN_CPP else "auto", "torch"):
            try:
                with torch.set_grad_enabled(not is_decoding):
                    actual = call(rule, arguments, kernel)
            except UserError:
                outcomes["refused"] += 1
                continue
            expected = call(rule, arguments, "reference")
            tolerance = {8: 1e-6, 4: 1e-2}.get(actual[0].dtype.itemsize, 0.1)
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
            outcomes["equal"] += 1
    assert min(outcomes["refused"], outcomes["equal"]) > 50


@pytest.mark.parametrize(
    ("rule", "kernel"), [(rule, "torch") for rule in RULES] + [(rule, "cpp") for rule in IN_CPP]
)
def test_a_second_derivative_is_right_or_refused(rule, kernel):
    def second(kernel):
        case = Case.draw(rule, 32)
        k, v = (case.inputs[name].requires_grad_() for name in "kv")
        loss = case.run(kernel=kernel)[0].sum()
        (slope,) = torch.autograd.grad(loss, k, create_graph=True)
        return torch.autograd.grad(loss + slope.square().sum(), v)

    if kernel == "cpp":
        with pytest.raises(UserError, match="no second derivative"):
            second(kernel)
    else:
        torch.testing.assert_close(second(kernel), second("reference"))


@pytest.mark.parametrize("axis", [0, 2, 3])
def test_an_empty_axis_gives_an_empty_result(axis):
    x = torch.ones(2, 20, 2, 4).narrow(axis, 0, 0)
    assert retnet(x, x, x, x.sum(-1))[0].shape == x.shape


def test_a_head_too_wide_for_the_stack_never_reaches_the_kernel():
    k, v = torch.ones(1, 2, 1, 4), torch.ones(1, 2, 1, WIDEST_HEAD + 1)
    with pytest.raises(UserError, match="up to 4,096"):
        retnet(k, k, v, -k[..., 0], kernel="cpp")


def test_tensors_with_no_memory_never_reach_the_kernel():
    case = Case.draw(Comba, 20)
    case.run(kernel="cpp")
    with FakeTensorMode() as mode:
        inputs = {name: mode.from_tensor(x) for name, x in case.inputs.items()}
        output, _ = case.rule(None, None, "cpp", **inputs)
    assert isinstance(output, FakeTensor) and output.shape == inputs["v"].shape


def test_a_forward_mode_derivative_is_refused():
    case = Case.draw(Comba, 20)
    with forward_ad.dual_level(), pytest.raises(UserError, match="no forward-mode"):
        case.inputs["v"] = forward_ad.make_dual(case.inputs["v"], case.inputs["v"])
        case.run(kernel="cpp")


def test_mones_ops_refuse_an_axis_that_would_broadcast_wrongly():
    state, tokens = torch.ones(2, 2, 3, 4, 4), torch.ones(2, 5, 2, 4)
    rates, momentum = torch.ones(2, 5, 2, 3), torch.ones(2, 2)
    assert mone.ops.write(state, state, tokens, tokens, rates, momentum)[0].shape == state.shape
    with pytest.raises(UserError, match=r"momentum \[2\]"):
        mone.ops.write(state, state, tokens, tokens, rates, momentum[0])
    with pytest.raises(UserError, match=r"q \[5, 2, 4\]"):
        mone.ops.read(state, tokens[0])
