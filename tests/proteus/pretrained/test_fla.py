"""Checkpoints of flash-linear-attention, against the logits of its own models."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import proteus
from common.errors import UserError
from common.runs.results import Results
from tests.helpers import documents, write_jsonl
from tests.proteus.pretrained.fla_reference import CASES, FIXTURE, IDS, drawn, save_checkpoint
from tests.small_models import small_tokenizer

STORED = json.loads(FIXTURE.read_text())
GATED = "gated_deltanet_options"
MLP = "model.layers.0.mlp"


@pytest.fixture(scope="module")
def tokenizer():
    return small_tokenizer("byte_level", start=True)


@pytest.fixture
def checkpoint(tmp_path, tokenizer):
    def save(case, weights=None, **changes):
        folder = tmp_path / "fla"
        tokenizer.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(STORED[case]["config"] | changes))
        save_file(weights or drawn(STORED[case]["shapes"]), folder / "model.safetensors")
        return folder

    return save


def assert_matches(logits, case):
    assert_close(logits[0], torch.tensor(STORED[case]["logits"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_logits_match_those_of_its_own_model(checkpoint, case):
    model = proteus.load(checkpoint(case))[0]
    assert_matches(model(IDS).logits, case)
    cache = proteus.ProteusCache()
    assert_matches(torch.cat([model(ids, cache=cache).logits for ids in IDS.split(1, 1)], 1), case)


def test_the_layout_of_early_2025_opens(checkpoint):
    weights = drawn(STORED[GATED]["shapes"])
    halves = [weights.pop(f"{MLP}.{part}_proj.weight") for part in ("gate", "up")]
    weights[f"{MLP}.gate_proj.weight"] = torch.cat(halves)
    weights["model.layers.0.attn.D"] = torch.ones(2)
    assert_matches(proteus.load(checkpoint(GATED, weights, norm_first=False))[0](IDS).logits, GATED)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn", {"layers": [1], "num_heads": 2}),
        ("attnres_block_size", 2),
        ("hidden_act", "powlu"),
        ("norm_first", True),
        ("num_v_heads", 4),
        ("qk_norm", "sum"),
        ("use_short_conv", False),
        ("a_later_option", 1),
    ],
)
def test_an_option_that_is_not_reproduced_is_refused_by_name(checkpoint, key, value):
    with pytest.raises(UserError, match=f"sets {key}="):
        proteus.load(checkpoint(GATED, **{key: value}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"use_gate": False}, "holds model.layers.0.attn.g_proj.weight"),
        ({"tie_word_embeddings": True}, "holds lm_head.weight"),
        ({"conv_size": 3}, "shape of model.layers.0.attn.q_conv1d.weight"),
    ],
)
def test_weights_that_do_not_fit_are_refused(checkpoint, changes, message):
    with pytest.raises(UserError, match=message):
        proteus.load(checkpoint(GATED, **changes))


def test_it_is_scored_after_its_start_token(proteus_command, tokenizer, tmp_path):
    folder, texts = save_checkpoint(tmp_path / "fla", tokenizer), documents(1, words=20)
    text = write_jsonl(tmp_path / "text.jsonl", texts)
    proteus_command(
        "eval", f"run={folder}", f"data.path={text}", "eval.samples=1", "eval.lengths=8"
    )
    ids = torch.tensor(tokenizer.encode(texts[0])[:9])
    assert ids[0] == tokenizer.bos_token_id
    expected = cross_entropy(proteus.load(folder)[0](ids[None, :-1]).logits[0], ids[1:])
    (row,) = (row for row in Results(folder).rows() if row["metric"] == "perplexity")
    assert math.log(row["value"]) == pytest.approx(expected.item(), abs=1e-4)


def test_it_is_scored_and_trained_on_with_blocks(proteus_command, tokenizer, corpus, tmp_path):
    folder = save_checkpoint(tmp_path / "fla", tokenizer, "comba_options", spare_rows=3)
    proteus_command("eval", f"run={folder}", f"data.path={corpus}", "eval.samples=2")
    assert {row["length"] for row in Results(folder).rows()} == {48}
    assert "as init_from=" in proteus_command("train", f"hf={folder}", status=2).err

    train = ("train", f"init_from={folder}", "data=local", f"data.path={corpus}")
    train += ("data.batch_size=2", "data.validation_samples=2", "trainer.max_steps=1")
    expected = proteus.load(folder)[0](IDS).logits[..., : len(tokenizer)]
    for blocks in (1, 4):
        out = tmp_path / str(blocks)
        proteus_command(*train, "optimizer.lr=1e-12", f"schedule.blocks={blocks}", f"out={out}")
        model = proteus.load(out)[0]
        assert model.config.schedule["horizon"] == 48
        assert torch.allclose(model(IDS).logits, expected, atol=1e-4) == (blocks == 1)
