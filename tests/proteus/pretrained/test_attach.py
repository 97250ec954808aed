"""`proteus.attach`, on random weights with the released models' head widths."""

import copy
import json
import pickle
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import proteus
from common.errors import UserError
from proteus.ops import gated_deltanet
from proteus.ops.layout import BlockLayout
from proteus.pretrained.masking import _positions
from tests.helpers import FIXTURES, python, random_ids
from tests.small_models import HYBRIDS, hybrid, small_tokenizer, with_vision_tower

EVERY_FAMILY = pytest.mark.parametrize("kind", HYBRIDS)
QWEN = "qwen3_5_text"
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def attached(kind=QWEN, **options):
    """One more block opens every four tokens."""
    return proteus.attach(hybrid(kind), **{"blocks": 16, "horizon": 64} | options)


def logits_and_gradients(model, ids, **inputs):
    output = model.train()(ids, labels=ids, use_cache=False, **inputs)
    return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))


def left_padded(lengths):
    real = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return random_ids(*real.shape), real.long()


@EVERY_FAMILY
def test_one_block_is_the_original_model_bit_for_bit(kind):
    ids, model = random_ids(2, 70), attached(kind, blocks=1)
    original = hybrid(kind)
    assert model.state_dict().keys() == original.state_dict().keys()
    expected = logits_and_gradients(original, ids)
    assert_close(logits_and_gradients(model, ids), expected, atol=0, rtol=0)


@EVERY_FAMILY
def test_a_mask_that_is_all_open_changes_nothing(kind):
    ids = random_ids(2, 70)
    expected = logits_and_gradients(hybrid(kind), ids)
    assert_close(logits_and_gradients(attached(kind, start=1.0), ids), expected, **CLOSE)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in HYBRIDS),
        (QWEN, {"renormalize": True}),
        ("olmo_hybrid", {"axis": "values", "renormalize": True}),
        (QWEN, {"axis": "heads", "blocks": 2}),
    ],
)
def test_logits_and_gradients_follow_the_rule_token_by_token(kind, options, monkeypatch):
    model, original, ids = attached(kind, **options), hybrid(kind), random_ids(2, 70)
    actual, unmasked = logits_and_gradients(model, ids), original(ids).logits
    layout = BlockLayout(options.get("axis", "keys"), options.get("renormalize", False))

    def definition(q, k, v, g, beta, **_):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        width = {"keys": k.shape[3], "values": v.shape[3], "heads": v.shape[2]}[layout.axis]
        mask = proteus.block_mask(70, width, options.get("blocks", 16), 64)
        q = q * q.shape[-1] ** -0.5
        return gated_deltanet(q, k, v, g, beta, mask, kernel="reference", layout=layout)

    modeling = sys.modules[type(original).__module__]
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", definition)
    assert_close(actual, logits_and_gradients(original, ids), atol=1e-3, rtol=1e-3)
    assert (actual[0] - unmasked).abs().max() > 0.1


@EVERY_FAMILY
@torch.no_grad()
def test_locked_rows_stay_zero_and_decoding_equals_a_full_pass(kind):
    model, (ids, real) = attached(kind), left_padded([40, 33])
    cache, pieces, start = None, [], 0
    for end in (10, 11, 12, 13, 30, 31, 40):
        output = model(ids[:, start:end], real[:, :end], cache=cache, use_cache=True)
        cache, start = output.cache, end
        pieces.append(output.logits)
        for layer in (0, 2):
            written = (cache.get_recurrent_state(layer) != 0).any(-1)  # [B, H, K]
            mask = proteus.block_mask(40, written.shape[-1], 16, 64)
            is_open = mask[real[:, :end].sum(1) - 1]
            assert torch.equal(written, is_open[:, None].expand_as(written))
    logits = torch.cat(pieces, 1)
    assert_close(logits[0], model(ids[:1]).logits[0], **CLOSE)
    assert_close(logits[1, 7:], model(ids[1:, 7:]).logits[0], **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_gradient(side):
    model, ids = attached(), random_ids(1, 30)
    pad = (7, 0) if side == "left" else (0, 7)
    real = torch.nn.functional.pad(torch.ones_like(ids), pad)

    def gradients(logits):
        return torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    padded = model(torch.nn.functional.pad(ids, pad, value=5), real).logits[real.bool()]
    assert_close(gradients(padded), gradients(model(ids).logits), **CLOSE)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}],
    ids=str,
)
def test_generation_from_a_padded_batch_equals_that_without_a_cache(options):
    model, (ids, real) = attached(), left_padded([14, 6])
    search = {"max_new_tokens": 8, "do_sample": False, "num_beams": options.get("num_beams", 1)}
    batch = model.generate(ids, attention_mask=real, **search | options)
    for row, prompt in zip(batch, (ids[:1], ids[1:, 8:]), strict=True):
        seen = torch.ones_like(prompt)
        alone = model.generate(prompt, attention_mask=seen, use_cache=False, **search)
        assert row[-8:].tolist() == alone[0, -8:].tolist()


@torch.no_grad()
def test_a_cache_can_be_reordered_and_rolled_back():
    model, (ids, real) = attached(), left_padded([30, 21])
    expected, cache = model(ids, real).logits, model(ids[:, :20], real[:, :20]).cache
    cache.activate_past_recording(recurrent_states_to_keep=4)
    guessed = model(ids[:, 20:28], real[:, :28], cache=cache).logits
    assert_close(guessed, expected[:, 20:28], **CLOSE)
    cache.crop(-3)
    cache.reorder_cache(torch.tensor([1, 0]))
    later = model(ids.flip(0)[:, 25:], real.flip(0), cache=cache).logits
    assert_close(later.flip(0), expected[:, 25:], **CLOSE)


def test_packed_samples_count_from_their_own_start():
    given = {"cu_seq_lens_q": torch.tensor([0, 3, 4, 6], dtype=torch.int32)}
    assert _positions(6, torch.device("cpu"), given).tolist() == [[1, 2, 3, 1, 1, 2]]


def test_the_mask_also_reaches_a_rule_that_is_a_plain_function(monkeypatch):
    """Without the `kernels` package, transformers does not turn its rules into modules."""
    ids, model = random_ids(1, 30), attached()
    expected, modeling = model(ids).logits, sys.modules[type(model).__module__]
    rule = modeling.torch_chunk_gated_delta_rule
    plain = rule.forward if isinstance(rule, torch.nn.Module) else rule
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", plain)
    assert torch.equal(attached()(ids).logits, expected)


@pytest.mark.slow
def test_a_layer_compiles_into_one_graph():
    ids, model = random_ids(1, 30), attached()
    expected = model(ids, use_cache=False).logits
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    assert_close(model(ids, use_cache=False).logits, expected)


def test_activation_checkpointing_keeps_the_mask():
    model, ids = attached(), random_ids(2, 30)
    expected = logits_and_gradients(model, ids)
    model.activation_checkpointing_enable()
    assert_close(logits_and_gradients(model, ids), expected)


def test_models_and_their_copies_have_schedules_of_their_own():
    ids, original = random_ids(1, 30), hybrid(QWEN)
    unmasked, model = original(ids).logits, attached()
    masked, twin = model(ids).logits, proteus.attach(copy.deepcopy(model), blocks=4)
    assert torch.equal(twin(ids).logits, attached(blocks=4)(ids).logits)
    assert torch.equal(model(ids).logits, masked)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, masked)
    assert torch.equal(original(ids).logits, unmasked)
    assert torch.equal(proteus.attach(model, blocks=1)(ids).logits, unmasked)


@EVERY_FAMILY
def test_the_schedule_is_saved_and_loaded_with_the_model(kind, tmp_path):
    model, ids = attached(kind, name="power", exponent=2.0), random_ids(1, 30)
    model.save_pretrained(tmp_path / "a")
    AutoModelForCausalLM.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    small_tokenizer("byte_level", False).save_pretrained(tmp_path / "b")
    by_its_class = proteus.attach(type(model).from_pretrained(tmp_path / "b"))
    by_its_class.save_pretrained(tmp_path / "c")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "c")
    for loaded in (proteus.load(tmp_path / "b")[0], by_its_class, again):
        assert type(loaded) is type(model)
        assert_close(loaded(ids).logits, model(ids).logits)


def test_loading_passes_its_options_on(tmp_path):
    attached().save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "use_cache": False}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert model(random_ids(1, 9)).cache is None


def test_a_model_with_a_vision_tower_is_attached_and_saved(tmp_path):
    whole, ids = with_vision_tower(hybrid(QWEN)), random_ids(1, 20)
    proteus.attach(whole, blocks=16, horizon=64).save_pretrained(tmp_path)
    for model in (whole, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_close(model(ids).logits, attached()(ids).logits, **CLOSE)


@pytest.mark.slow
def test_transformers_alone_never_loads_it_without_its_schedule(tmp_path):
    model, ids = attached(), random_ids(1, 30)
    model.save_pretrained(tmp_path)
    script = f"""
import pytest, torch
from transformers import AutoModelForCausalLM
with pytest.raises(ValueError, match="trust_remote_code"):
    AutoModelForCausalLM.from_pretrained("{tmp_path}", trust_remote_code=False)
model = AutoModelForCausalLM.from_pretrained("{tmp_path}", trust_remote_code=True)
print(model(torch.tensor({ids.tolist()})).logits[0, -1].tolist())
"""
    logits = torch.tensor(json.loads(python("-c", script).stdout))
    assert_close(logits, model(ids).logits[0, -1])


@pytest.mark.slow
def test_trainer_fine_tunes_it_with_lora(tmp_path):
    from peft import LoraConfig, get_peft_model

    ids, lora = random_ids(1, 30), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    model, masked = get_peft_model(attached(), lora), attached()(ids, labels=ids).loss
    keys = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    rows = [{"input_ids": ids[0], "labels": ids[0]}]
    loss = transformers.Trainer(model, keys, train_dataset=rows).train().training_loss
    assert loss == pytest.approx(masked.item(), abs=1e-4)
    merged = model.merge_and_unload().eval()
    merged.save_pretrained(tmp_path / "merged")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(loaded(ids).logits, merged(ids).logits)


def test_a_model_with_one_block_is_saved_as_the_original(tmp_path):
    attached().save_pretrained(tmp_path / "a")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    proteus.attach(model, blocks=1).save_pretrained(tmp_path / "b")
    saved = json.loads((tmp_path / "b/config.json").read_text())
    assert saved["model_type"] == QWEN
    assert "auto_map" not in saved


def test_a_model_that_was_saved_in_the_first_format_opens():
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "attached")
    stored = load_file(FIXTURES / "attached/expected.safetensors")
    assert_close(model(stored["ids"]).logits, stored["logits"], **CLOSE)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, "has no schedule"),
        ({"format": 2, "schedule": {}}, "format 2"),
        ({"format": 1, "schedule": {"name": "evil.x", "blocks": 2, "horizon": 8}}, "run its code"),
    ],
)
def test_a_saved_schedule_that_cannot_be_used_is_refused(record, message, tmp_path):
    attached().save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"proteus": record}))
    for load in (proteus.load, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(UserError, match=message):
            load(tmp_path)


def test_any_other_model_is_refused_by_name():
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=8, **shape))
    for model, message in [
        (llama, r"(?s)LlamaForCausalLM, which is a llama model.*Qwen3-Next"),
        (torch.nn.Linear(1, 1), "Linear is not a model of transformers"),
        (hybrid(QWEN, layer_types=["full_attention"] * 3), "no gated-delta layers"),
    ]:
        with pytest.raises(UserError, match=message):
            proteus.attach(model, blocks=16, horizon=64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": 129}, "128 coordinates"),
        ({"horizon": None}, "no horizon"),
        ({"name": "learned", "ramp": 1, "lr_share": 1}, "would add weights"),
        ({"axis": "heads", "blocks": 2, "renormalize": True}, "cannot renormalize"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        attached(**options)


def test_a_layer_that_would_run_unmasked_is_refused():
    model, ids = attached(), random_ids(1, 9)
    with pytest.raises(UserError, match="without the positions"):
        model.model.forward(ids)
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states
    with pytest.raises(UserError, match="does not call transformers' gated delta rule"):
        model(ids)
