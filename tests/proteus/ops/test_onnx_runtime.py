"""The matrix rules against ONNX Runtime's kernel, an independent implementation."""

import pytest
import torch

from proteus import ops
from proteus.contract import all_rules
from scripts.onnx_peer import RULES, linear_attention


@pytest.mark.parametrize("length", [1, 300])
@pytest.mark.parametrize("name", RULES)
def test_outputs_and_states_are_within_1e_4(name, length):
    (rule,) = (rule for rule in all_rules() if rule.__name__.lower() == name.replace("_", ""))
    draw = ops.Draw(2, length, 3, 64, torch.Generator().manual_seed(0), value_dim=64)
    inputs = rule.example(draw)[0] | {"state": draw.normal(2, 3, 64, 64)}
    inputs = {key: x.float() for key, x in inputs.items()}
    expected = [torch.from_numpy(x) for x in linear_attention(name, inputs)()]
    for kernel in ("auto", "torch", "reference"):
        with torch.no_grad():
            output, state = getattr(ops, name)(**inputs, kernel=kernel)
        torch.testing.assert_close([output.flatten(2), state], expected, rtol=0, atol=1e-4)
