"""Sliding-window attention, alone and in hybrids. `titans_mag` takes every model's tests."""

import json
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM

from common.errors import UserError
from proteus import ProteusCache
from proteus.config import require_used
from proteus.layers import attention
from proteus.schema.training import TrainConfig
from tests.helpers import compose, micro_model, random_ids

HYBRID = "model.pattern=[comba,window]"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def windowed(window, *overrides):
    keys = "model.pattern=[window]", f"model.attention_window={window}"
    return micro_model("transformer", *keys, *overrides)


@pytest.fixture(autouse=True)
def _several_pieces(monkeypatch):
    monkeypatch.setattr(attention, "PIECE", 7)


def test_a_window_that_covers_the_input_is_full_attention():
    full, ids = micro_model("transformer"), random_ids(2, 30)
    assert torch.equal(windowed(30)(ids).logits, full(ids).logits)
    shorter = windowed(29)(ids).logits
    assert_close(shorter[:, :29], full(ids).logits[:, :29])
    assert not torch.allclose(shorter[:, 29], full(ids).logits[:, 29], atol=1e-4)
    assert windowed(30).flops_per_token(30) == full.flops_per_token(30)


@pytest.mark.parametrize("window", [1, 5, 12])
def test_one_layer_sees_its_window_as_if_that_were_the_whole_text(window):
    """Rotary positions are relative, so the text may begin anywhere."""
    one, ids = "model.num_hidden_layers=1", random_ids(2, 25)
    ours, full = windowed(window, one), micro_model("transformer", one)
    alone = [full(ids[:, max(0, end - window) : end]).logits[:, -1] for end in range(1, 26)]
    results = [
        (logits, torch.autograd.grad(logits.sin().mean(), list(model.parameters())))
        for model, logits in ((ours, ours(ids).logits), (full, torch.stack(alone, 1)))
    ]
    assert_close(*results)


def test_the_flops_of_a_window_count_the_keys_that_it_sees():
    mixer = windowed(100).model.layers[0].mixer
    seen = sum(min(position, 100) for position in range(1, 1001)) / 1000
    assert mixer.mixing_flops(1000) == pytest.approx(4 * 32 * seen, rel=0.001)


@torch.no_grad()
def test_a_hybrid_decodes_past_any_padding_with_a_cache_of_its_window():
    model = micro_model("comba", HYBRID, "model.attention_window=6", "kernel=cpp")
    ids, real, cache = random_ids(3, 50), torch.ones(3, 50, dtype=torch.bool), ProteusCache()
    real[0, :23], real[1, 20:31], real[2, 45:], real[2, 33] = False, False, False, False
    cuts = [0, 3, 20, *range(29, 37), 50]
    logits = [model(ids[:, a:b], real[:, :b], cache=cache).logits for a, b in pairwise(cuts)]
    for batched in (torch.cat(logits, 1), model(ids, real).logits):
        for row, tokens, kept in zip(batched, ids, real, strict=True):
            assert_close(row[kept], model(tokens[kept][None]).logits[0])
    keys = cache.states[1].keys
    assert keys.shape[1] == 5 and keys.untyped_storage().nbytes() == keys.nbytes


def test_a_pattern_repeats_and_each_layer_takes_its_own_keys():
    keys = "model.pattern=[window,titans,swla]", "model.num_hidden_layers=5", "model.chunk=8"
    model = micro_model("titans", *keys, "schedule=learned")
    mixers = [layer.mixer for layer in model.model.layers]
    kinds = ["WindowAttention", "TitansMixer", "SWLAMixer"]
    assert [type(mixer).__name__ for mixer in mixers] == kinds + kinds[:2]
    assert mixers[4].chunk == 8 and mixers[2].openings is not None
    weights = sum(parameter.numel() for parameter in model.model.layers.parameters())
    assert weights == pytest.approx(5 * 12 * 32**2, rel=0.04)
    model.stretch_horizon(84)


def test_a_hybrid_trains_exports_and_generates(micro, tmp_path, proteus_command):
    run, export = tmp_path / "run", tmp_path / "export"
    arguments = (*micro, HYBRID, "schedule.axis=values", "trainer.max_steps=3", f"out={run}")
    assert "GPU hours" in proteus_command(*arguments, "dry_run=true").out
    proteus_command(*arguments)
    proteus_command("export", f"run={run}", f"out={export}")
    proteus_command("generate", f"run={export}", "prompt=It", "max_new_tokens=20")
    card = (export / "README.md").read_text()
    assert "# comba + window with Proteus" in card and "along the values" in card
    loaded = AutoModelForCausalLM.from_pretrained(export, max_position_embeddings=4096)
    assert (loaded.model.layers[1].mixer.window, loaded.model.schedule.axis) == (16, "values")

    settings = json.loads((export / "config.json").read_text())
    (export / "config.json").write_text(json.dumps(settings | {"pattern": ["other.Mixer"]}))
    assert (
        "not a built-in mixer"
        in proteus_command("generate", f"run={export}", "prompt=It", status=2).err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("comba model.pattern=[comba,windows]", "names windows, which is not a built-in"),
        ("comba model.pattern=[comba,window,window]", "names 3 layers, and the model has 2"),
        ("comba model.pattern=[window]", "no memory for a schedule"),
        ("hope model.pattern=[window,comba]", "needs softmax attention"),
        ("comba model.attention_window=8", "model.attention_window has no effect"),
        (f"titans {HYBRID} model.chunk=8", "model.chunk has no effect"),
        ("transformer model.value_expansion=2", "model.value_expansion has no effect"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(UserError, match=message):
        require_used(TrainConfig.parse(compose(*f"model={arguments}".split())).model)
        micro_model(*arguments.split())
