"""The fused decode step on a CPU, against the token-by-token definition."""

import pytest
import torch

from proteus.contract import Case, all_rules
from proteus.ops import cpp, kernels
from proteus.ops.comba import Comba
from proteus.ops.state import merge_rows, select_rows, state_tensors

NAMES = ("StableTitans", "Comba", "GatedDeltaNet", "DeltaNet", "SWLA", "RetNet")
RULES = [next(rule for rule in all_rules() if rule.__name__ == name) for name in NAMES]
LENGTH = 37  # past two of Titans' chunks


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(kernels, "_sound_steps", {})
    cpp.library.cache_clear()
    with torch.no_grad():
        yield


def decoded(case, kernel, mask=None, state=None):
    outputs = []
    for time in range(LENGTH):
        output, state = case.run(mask, state, kernel, slice(time, time + 1))
        outputs.append(output)
    return torch.cat(outputs, 1), state


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_it_equals_the_definition_under_every_reading_and_mask(rule, monkeypatch):
    for reading in rule.readings:
        case = Case.draw(rule, LENGTH, reading=reading)
        shared = case.mask(30)
        for mask in (None, shared, torch.stack([shared, case.mask(30, late=3).flip(-1)])):
            expected = case.run(mask, kernel="reference")
            case.run(kernel="auto", tokens=slice(1))  # its self-check needs the definition
            with monkeypatch.context() as patch:
                patch.setattr(rule, "step", None)
                actual = decoded(case, "auto", mask)
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_rows_may_be_at_different_positions_and_the_old_state_is_kept(rule):
    case, rows = Case.draw(rule, LENGTH), [torch.tensor([0]), torch.tensor([1])]
    warm = [case.run(tokens=slice(seen))[1] for seen in (5, 18)]
    mixed = merge_rows([select_rows(*pair) for pair in zip(warm, rows, strict=True)], rows)
    before = [part.clone() for part in state_tensors(mixed)]
    actual, expected = (decoded(case, kernel, state=mixed) for kernel in ("auto", "reference"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    assert all(map(torch.equal, before, state_tensors(mixed)))


def test_a_subclass_with_its_own_step_keeps_it(monkeypatch):
    step = Comba.step
    monkeypatch.setattr(Comba, "step", lambda *a, v, **inputs: step(*a, v=2 * v, **inputs))
    case = Case.draw(Comba, LENGTH)
    assert torch.equal(decoded(case, "auto")[0], decoded(case, "reference")[0])


def test_without_a_compiler_the_definition_decodes(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    case = Case.draw(Comba, LENGTH)
    assert torch.equal(decoded(case, "auto")[0], decoded(case, "reference")[0])
