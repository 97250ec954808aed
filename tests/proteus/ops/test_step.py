"""The fused decode step on a CPU, against the token-by-token definition."""

import pytest
import torch

from proteus.contract import Case, all_rules
from proteus.ops import cpp, kernels
from proteus.ops.comba import Comba
from proteus.ops.cpp import step
from proteus.ops.state import merge_rows, select_rows, state_tensors
from tests.helpers import RECURRENT, micro_model, random_ids

NAMES = ("Titans", "Comba", "GatedDeltaNet", "DeltaNet", "SWLA", "RetNet")
RULES = [next(rule for rule in all_rules() if rule.__name__ == name) for name in NAMES]
LENGTH = 37  # past two of Titans' chunks


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(kernels, "_sound_steps", {})
    cpp.library.cache_clear()
    step._compiles.cache_clear()
    with torch.no_grad():
        yield
    step._compiles.cache_clear()


def decoded(case, kernel, mask=None, state=None):
    outputs = []
    for time in range(LENGTH):
        output, state = case.run(mask, state, kernel, slice(time, time + 1))
        outputs.append(output)
    return torch.cat(outputs, 1), state


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_it_equals_the_definition_under_every_layout_and_mask(rule, monkeypatch):
    for layout in rule.layouts:
        case = Case.draw(rule, LENGTH, layout=layout)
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
    usual = Comba.step
    monkeypatch.setattr(Comba, "step", lambda *a, v, **inputs: usual(*a, v=2 * v, **inputs))
    case = Case.draw(Comba, LENGTH)
    assert torch.equal(decoded(case, "auto")[0], decoded(case, "reference")[0])


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_model_decodes_the_logits_of_one_whole_pass(name, batch, monkeypatch):
    model, tokens, used = micro_model(name), random_ids(batch, 20), set()
    expected = model(tokens).logits
    monkeypatch.setattr(step, "call", lambda f, *x: (used.add(f.__name__), cpp.call(f, *x)))
    cache, logits = None, []
    for token in tokens.split(1, 1):
        output = model(token, cache=cache, use_cache=True)
        cache, logits = output.cache, [*logits, output.logits]
    torch.testing.assert_close(torch.cat(logits, 1), expected, rtol=0, atol=1e-4)
    assert used >= {"rms_norm", "convolve", "activate"} and ("linear" in used) == (batch == 1)
    assert len(used - {"linear"}) > 3 or name == "kda"  # the rule's step, which KDA lacks


def test_without_a_compiler_the_definition_decodes(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert micro_model("comba")(random_ids(1, 1)).logits.isfinite().all()
    case = Case.draw(Comba, LENGTH)
    assert torch.equal(decoded(case, "auto")[0], decoded(case, "reference")[0])
