import pytest
import torch

from proteus import contract
from proteus.ops.comba import Comba
from proteus.ops.matrix import chunked_delta
from proteus.ops.titans.normed import chunks as normed_chunks
from proteus.ops.titans.normed.rule import Titans
from proteus.ops.titans.stable import chunks as stable_chunks
from proteus.ops.titans.stable.rule import StableTitans
from tests.helpers import RECURRENT, compose, python

OURS = [rule for rule in contract.all_rules() if rule.__module__.startswith("proteus.")]
RULES = [rule for rule in OURS if rule.fused]


@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize(
    ("rule", "kernel"), [(rule, "torch") for rule in OURS] + [(rule, "cpp") for rule in RULES]
)
def test_contract(rule, kernel, check):
    check(rule, kernel)


def test_every_recurrent_model_has_a_rule_under_contract():
    mixers = {compose(f"model={name}")["model"]["mixer"] for name in RECURRENT} | {"titans"}
    assert {rule.__name__.lower() for rule in RULES} == {n.replace("_", "") for n in mixers}


@pytest.mark.parametrize("check", contract.CHECKS[:2])
@pytest.mark.parametrize("rule", [Titans, StableTitans])
def test_titans_keeps_the_contract_when_it_recomputes_spans(monkeypatch, rule, check):
    for module in (normed_chunks, stable_chunks):
        monkeypatch.setattr(module, "STATE_BUDGET", 1)
    check(rule)


def test_the_titans_with_a_norm_fails_the_check_of_the_gradient(monkeypatch, capsys):
    monkeypatch.setattr(contract, "KNOWN_UNSTABLE", ())
    monkeypatch.setattr(contract, "CHECKS", contract.CHECKS[-1:])
    assert contract.main(["Titans"]) == 1
    assert "at 8,192" in capsys.readouterr().err


@pytest.mark.parametrize("rule", RULES)
def test_the_cpp_kernels_keep_the_contract_over_several_spans(monkeypatch, rule):
    for module in ("matrix", "titans", "stable_titans"):
        monkeypatch.setattr(f"proteus.ops.cpp.{module}.SPAN", 3)
    contract.fast_form_equals_definition(rule, "cpp")


def ignores_the_mask(self, state, mask, **inputs):
    return chunked_delta(state, **inputs)


def peeks_ahead(self, state, mask, v, **inputs):
    return chunked_delta(state, v=v + 1e-6 * v.roll(-1, 1), **inputs)


def forgets_its_state(self, state, mask, sound=Comba.chunked, **inputs):
    return sound(self, torch.zeros_like(state), mask, **inputs)


def blows_up(self, state, mask, beta, **inputs):
    return chunked_delta(state, beta=100 * beta, **inputs)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (ignores_the_mask, contract.fast_form_equals_definition),
        (ignores_the_mask, contract.locked_state_is_bit_identical),
        (peeks_ahead, contract.no_output_depends_on_a_later_token),
        (forgets_its_state, contract.pieces_equal_the_whole),
        (blows_up, contract.a_repeated_token_stays_finite),
    ],
)
def test_a_faulty_rule_fails(monkeypatch, fault, check):
    monkeypatch.setattr(Comba, "chunked", fault)
    with pytest.raises(AssertionError):
        check(Comba)


def test_the_ops_need_only_torch():
    absent = ["transformers", "lightning", "hydra", "datasets", "yaml"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from proteus import contract; contract.one_block_equals_no_mask(contract.all_rules()[0])"
    )
    python("-c", program)
