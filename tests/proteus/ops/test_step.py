"""The fused decode step on a CPU, against the token-by-token definition."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.parametrize import register_parametrization

from proteus.cache import ProteusCache
from proteus.contract import Case, all_rules
from proteus.layers import decoding
from proteus.ops import Draw, cpp, kernels
from proteus.ops.comba import Comba
from proteus.ops.cpp import step
from proteus.ops.state import merge_rows, select_rows, state_tensors
from tests.helpers import RECURRENT, micro_model, random_ids

NAMES = ("Titans", "Comba", "GatedDeltaNet", "DeltaNet", "SWLA", "RetNet", "KDA")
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


def record_kernels(monkeypatch, used):
    usual = step.run
    for module in (step, decoding):
        monkeypatch.setattr(module, "run", lambda *x, **y: (used.add(x[0]), usual(*x, **y)))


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


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_it_equals_the_definition_at_a_width_with_every_size_of_register_block(rule):
    inputs, weights = rule.example(Draw(2, 3, 2, 8 * 15 + 1, torch.Generator().manual_seed(0)))
    found = []
    for kernel in ("auto", "reference"):
        state = None
        for time in range(3):
            token = {name: x[:, time : time + 1] for name, x in inputs.items()}
            output, state = rule(**weights)(None, state, kernel, **token)
        found.append((output, state))
    torch.testing.assert_close(*found, rtol=0, atol=1e-9)


def test_a_token_keeps_its_forward_mode_derivative():
    case, tangents = Case.draw(Comba, 1), []
    with forward_ad.dual_level():
        case.inputs["v"] = forward_ad.make_dual(case.inputs["v"], case.inputs["v"])
        for kernel in ("auto", "reference"):
            tangents.append(forward_ad.unpack_dual(case.run(kernel=kernel)[0]).tangent)
    assert torch.equal(*tangents)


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
    record_kernels(monkeypatch, used)
    cache, logits = None, []
    for token in tokens.split(1, 1):
        output = model(token, cache=cache, use_cache=True)
        cache, logits = output.cache, [*logits, output.logits]
    torch.testing.assert_close(torch.cat(logits, 1), expected, rtol=0, atol=1e-4)
    assert used >= {"rms_norm", "convolve", "activate"} and ("linear" in used) == (batch == 1)
    assert used >= {"before_rule", "after_rule", "titans" if name == "titans" else "matrix"}


def doubled(module, inputs, output):
    return 2 * output


def wrapped(block):
    block.mixer.beta = nn.Sequential(block.mixer.beta, nn.Tanh())


def overridden(block):
    usual = block.mixer.conv.forward
    block.mixer.conv.forward = lambda x, past: usual(2 * x, past)


def transposed(block):
    weight = block.mixer.o_proj.weight
    weight.data = weight.data.mT.contiguous().mT


CHANGES = {
    "wrapped": wrapped,
    "overridden": overridden,
    "transposed": transposed,
    "a hook": lambda block: block.mlps[0].up_proj.register_forward_hook(doubled),
    "a gate's hook": lambda block: block.mixer.decay.register_forward_hook(doubled),
    "a pre-hook": lambda block: block.mlps[0].register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "a parametrization": lambda block: register_parametrization(block.norm, "weight", nn.Tanh()),
    "new weights": lambda block: setattr(block.norm, "weight", nn.Parameter(-block.norm.weight)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_decoding_follows_a_block_that_is_changed_between_tokens(change):
    model, tokens = micro_model("comba"), random_ids(1, 8)
    cache = model(tokens[:, :6], use_cache=True).cache
    model(tokens[:, 6:7], cache=cache)

    def logits():
        return model(tokens[:, 7:], cache=copy.copy(cache)).logits

    before = logits()
    CHANGES[change](model.model.layers[-1])
    with torch.enable_grad():  # which runs torch's operations alone
        expected = logits()
    torch.testing.assert_close(logits(), expected, rtol=0, atol=1e-5)
    assert torch.allclose(before, expected, atol=1e-4) == (change == "transposed")


def test_a_hook_on_a_gate_runs_once_for_a_token_if_a_later_module_has_one_too():
    model, calls = micro_model("comba"), []
    cache, mixer = model(random_ids(1, 4), use_cache=True).cache, model.model.layers[0].mixer
    for module in (mixer.beta, mixer.o_proj):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    model(random_ids(1, 1), cache=cache)
    assert calls == [mixer.beta, mixer.o_proj]


@pytest.mark.parametrize(
    "keys",
    [
        ["model.conv_size=1", "model.value_expansion=2", "model.memory_expansion=2"],
        ["model.write=false"],
        ["schedule.axis=values"],
        ["schedule=learned"],
    ],
)
def test_a_model_with_other_settings_decodes_the_logits_of_one_whole_pass(keys):
    model, tokens = micro_model("swla", *keys), random_ids(2, 14)
    cache = ProteusCache()
    logits = [model(token, cache=cache).logits for token in tokens.split(1, 1)]
    torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits, rtol=0, atol=1e-4)


def test_without_a_compiler_the_definition_decodes(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert micro_model("comba")(random_ids(1, 1)).logits.isfinite().all()
    case = Case.draw(Comba, LENGTH)
    assert torch.equal(decoded(case, "auto")[0], decoded(case, "reference")[0])
