import pytest
import torch
import torch.nn.functional as F

from mone import ops


def network(weights, x):
    w_in, w_gate, w_out = weights
    return w_out @ (F.silu(w_in @ x) * (w_gate @ x))


def definition(weights, velocity, k, v, rates, momentum, renormalized):
    """One head's write, a token at a time, with gradients from autograd."""
    step = 0
    for key, value, rate in zip(k, v, rates, strict=True):
        (gradient,) = torch.autograd.grad(
            -value @ network(weights, key), weights, create_graph=True
        )
        step = step + rate[:, None, None] * gradient
    velocity = momentum * velocity + step
    updated = weights - velocity
    scaled = F.normalize(updated, dim=-1) * weights.norm(dim=-1, keepdim=True)
    updated = torch.cat([scaled[:renormalized], updated[renormalized:]])
    return updated, velocity


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, generator=generator, dtype=torch.float64).requires_grad_() for s in shapes
    ]


@pytest.mark.parametrize(("switches", "renormalized"), [((), 3), ((True, False), 2), ((False,), 0)])
def test_write_equals_its_definition_in_values_and_gradients(switches, renormalized):
    state, tokens = (2, 3, 3, 5, 5), (2, 7, 3, 5)
    inputs = draw(state, state, tokens, tokens, (2, 7, 3, 3), (2, 3))
    weights, velocity, k, v, rates, momentum = inputs
    ours = [x[1, 2] for x in ops.write(*inputs, *switches)]
    head = (weights[1, 2], velocity[1, 2], k[1, :, 2], v[1, :, 2], rates[1, :, 2], momentum[1, 2])
    results = [
        (tuple(result), torch.autograd.grad(sum(x.sin().sum() for x in result), inputs))
        for result in (ours, definition(*head, renormalized))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=1e-9)


def test_read_equals_its_definition():
    weights, q = draw((2, 3, 3, 5, 5), (2, 7, 3, 5))
    expected = torch.stack([network(weights[1, 2], x) for x in q[1, :, 2]])
    torch.testing.assert_close(ops.read(weights, q)[1, :, 2], expected, rtol=0, atol=1e-9)


def test_the_state_stays_in_float32_under_autocast_and_inference_mode():
    state, tokens = (1, 1, 3, 5, 5), (1, 7, 1, 5)
    inputs = [
        x.detach().bfloat16() for x in draw(state, state, tokens, tokens, (1, 7, 1, 3), (1, 1))
    ]
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        mixed = ops.write(*inputs)
    torch.testing.assert_close(mixed, ops.write(*(x.float() for x in inputs)), rtol=0, atol=0)
