import pytest
import torch

from proteus import contract
from proteus.ops.comba import Comba
from proteus.ops.matrix import chunked_delta
from proteus.ops.titans import chunks
from proteus.ops.titans.rule import Titans
from proteus.ops.titans_v1 import TitansV1
from tests.helpers import RECURRENT, compose, python

OURS = [rule for rule in contract.all_rules() if rule.__module__.startswith("proteus.")]
RULES = [rule for rule in OURS if rule.fused]
IN_CPP = [rule for rule in RULES if "cpp" in rule.fused]


@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize(
    ("rule", "kernel"), [(rule, "torch") for rule in OURS] + [(rule, "cpp") for rule in IN_CPP]
)
def test_contract(rule, kernel, check):
    if (rule, check) == contract.NEGATIVE_CONTROL:
        with pytest.raises(AssertionError, match="at 8,192"):
            check(rule, kernel)
    else:
        check(rule, kernel)


def test_every_recurrent_model_has_a_rule_under_contract():
    mixers = {compose(f"model={name}")["model"]["mixer"] for name in RECURRENT}
    assert {rule.__name__.lower() for rule in RULES} == {n.replace("_", "") for n in mixers}


@pytest.mark.parametrize("check", contract.CHECKS[:2])
def test_titans_keeps_the_contract_when_it_recomputes_spans(monkeypatch, check):
    monkeypatch.setattr(chunks, "STATE_BUDGET", 1)
    check(Titans)


def test_titans_v1_takes_a_scale_in_both_forms(monkeypatch):
    def with_scale(draw, example=TitansV1.example):
        inputs, weights = example(draw)
        return inputs | {"scale": draw.vectors(weights["w1"].shape[-1]).sigmoid()}, weights

    monkeypatch.setattr(TitansV1, "example", with_scale)
    contract.fast_form_equals_definition(TitansV1)


def test_only_the_negative_control_may_fail_and_it_must(monkeypatch, capsys):
    def refusing(rule, layout):
        assert rule is Titans, "it grows"

    monkeypatch.setattr(contract, "CHECKS", [refusing])
    monkeypatch.setattr(contract, "NEGATIVE_CONTROL", (TitansV1, refusing))
    assert [contract.main([name]) for name in ("Titans", "TitansV1", "SoftTitans")] == [0, 0, 1]
    monkeypatch.setattr(contract, "NEGATIVE_CONTROL", (Titans, refusing))
    assert contract.main(["Titans"]) == 1
    assert "it passed" in capsys.readouterr().err


@pytest.mark.parametrize("rule", IN_CPP)
def test_the_cpp_kernels_keep_the_contract_over_several_spans(monkeypatch, rule):
    for module in ("matrix", "titans"):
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
