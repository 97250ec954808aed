import copy
import io

import pytest
import torch

from proteus.hope import GatedAdamW
from tests.helpers import micro_model, random_ids

SETTINGS = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1}


def hope(*overrides):
    """Four blocks, which open at steps 1, 6, 11 and 16."""
    model = micro_model("hope", "schedule.horizon=20", *overrides).double()
    return model, GatedAdamW(model.parameter_groups(), **SETTINGS)


def train(model, optimizer, steps):
    for step in steps:
        model.begin_step(step)
        optimizer.zero_grad()
        model.score(random_ids(2, 12, seed=step), random_ids(2, 12, seed=-step)).loss.backward()
        optimizer.step()


def by_unit(mlp):
    return torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T], 1).detach()


def test_units_are_bit_identical_until_they_open_and_change_only_on_their_period():
    model, optimizer = hope()
    mlps = model.model.layers[1].mlps
    for step in range(1, 21):
        before = [(by_unit(mlp), mlp.norm.weight.clone()) for mlp in mlps]
        train(model, optimizer, [step])
        for mlp, (units, norm), period in zip(mlps, before, (1, 2, 4), strict=True):
            due = step % period == 0
            is_open = torch.arange(mlp.width) < (1 + (step - 1) // 5) * mlp.width // 4
            assert torch.equal((by_unit(mlp) != units).any(1), is_open & due)
            assert torch.equal(mlp.norm.weight, norm) != due


def test_one_block_and_period_one_is_torchs_adamw():
    model, optimizer = hope("schedule.blocks=1", "model.periods=[1,1]")
    twin = copy.deepcopy(model)
    plain = [
        {key: group[key] for key in ("params", "weight_decay") if key in group}
        for group in twin.parameter_groups()
    ]
    train(model, optimizer, range(1, 9))
    train(twin, torch.optim.AdamW(plain, **SETTINGS), range(1, 9))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("restart", [True, False])
def test_a_late_unit_is_a_new_adamw_on_the_mean_gradient_of_each_period(restart):
    gradients = torch.randn(12, 2, 3, generator=torch.Generator().manual_seed(0))
    ours, late = torch.ones(2, 3, requires_grad=True), torch.ones(3, requires_grad=True)
    gating = {"period": 2, "openings": [1, 5], "unit_axis": 0, "restart_bias_correction": restart}
    optimizer = GatedAdamW([{"params": [ours], **gating}], **SETTINGS)
    for ours.grad in gradients:
        optimizer.step()
    optimizer = torch.optim.AdamW([late], **SETTINGS)
    for late.grad in gradients[4:, 1].unflatten(0, (-1, 2)).mean(1):
        optimizer.step()
    assert torch.allclose(ours[1], late, rtol=0, atol=1e-6) == restart


def test_a_resume_inside_a_period_changes_nothing():
    (model, optimizer), (resumed, new_optimizer), file = hope(), hope(), io.BytesIO()
    train(model, optimizer, range(1, 8))
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights)
    new_optimizer.load_state_dict(state)
    train(model, optimizer, range(8, 14))
    train(resumed, new_optimizer, range(8, 14))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_decay_locked_shrinks_locked_units_and_does_nothing_else():
    model, optimizer = hope("model.decay_locked=true")
    mlp = model.model.layers[0].mlps[0]
    before = by_unit(mlp)[-1]
    train(model, optimizer, range(1, 4))
    torch.testing.assert_close(by_unit(mlp)[-1], before * (1 - 0.01 * 0.1) ** 3)


@pytest.mark.parametrize("masked", [True, False])
def test_locked_units_reach_the_forward_pass_unless_masked(masked):
    model, ids = hope(f"model.mask_forward={masked}")[0], random_ids(1, 9)
    model.begin_step(1)
    before = model(ids).logits
    model.model.layers[0].mlps[0].up_proj.weight.data[-1] += 1
    assert torch.equal(model(ids).logits, before) == masked


def test_locked_gradients_are_dropped_before_clipping():
    model, optimizer = hope()
    model.score(random_ids(2, 12), random_ids(2, 12, seed=1)).loss.backward()
    optimizer.drop_locked_gradients()
    grad = model.model.layers[0].mlps[2].down_proj.weight.grad
    assert torch.equal(grad.any(0), torch.arange(grad.shape[1]) < grad.shape[1] // 4)
