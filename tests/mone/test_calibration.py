"""`init.name=calibrated`, its losses, and the activation cache."""

import shutil
import sys

import pytest
import torch

import mone
from common.base.loss import IGNORED
from common.data.tokenizer import Tokenizer
from common.runs.checkpoints import Checkpoints
from mone import ops
from mone.cli import main
from mone.model.network import MoNe
from mone.training.answers import AnswerFinder
from mone.training.init.calibrated import calibrate, statistics
from mone.training.losses.addressing import PLACE_SHARPNESS, place_loss
from tests.helpers import FIXTURES, SMOLLM2, downloaded, history, weights
from tests.small_models import save_model, small_tokenizer


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """The recipe on a small random Llama."""
    folder = tmp_path_factory.mktemp("llama")
    shape = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 6}
    save_model(folder, small_tokenizer("byte_level", False), **shape)
    memory = ("memory.rank=16", "memory.alpha=16", "init.samples=6")
    data = (
        "data.haystack=manual",
        "data.wording=short",
        "data.max_new_tokens=16",
        "data.batch_size=2",
    )
    data += ("data.context=256", "data.min_context=256", "data.validation_samples=2")
    steps = ("trainer.max_steps=4", "trainer.accelerator=cpu", "checkpoint.keep_every=2")
    return ("train", "recipe=calibrated", f"backbone.name={folder}", *memory, *data, *steps)


@pytest.fixture(scope="module")
def run(calibrated, tmp_path_factory):
    out = tmp_path_factory.mktemp("calibrated") / "run"
    assert main([*calibrated, f"out={out}"]) == 0
    return out


def test_an_answer_is_found_word_by_word_and_only_whole():
    tokenizer = Tokenizer("bytes")
    context = torch.tensor([tokenizer.encode("14 cat, 41 cab")])
    targets = torch.tensor([[IGNORED, *tokenizer.encode(" cab 41 dog")]])
    places = AnswerFinder(tokenizer)(context, targets)
    assert places.columns.tolist() == [2, 3, 4, 6, 7]
    assert places.found.nonzero()[:, 1].tolist() == [11, 12, 13, 8, 9]

    queries, keys = torch.randn(5, 2, 3), torch.randn(1, 14, 2, 3)
    logits = PLACE_SHARPNESS * torch.einsum("ahd,nhd->an", queries, keys[0]) / 2
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([11, 12, 13, 8, 9]))
    torch.testing.assert_close(place_loss(queries, keys, context >= 0, places), 5 * expected)


def test_a_cut_off_calibration_goes_on(calibrated, run, tmp_path, mone_command, monkeypatch):
    added, add = [], calibrate.add_for_memory

    def counted(*arguments, **options):
        added.append(None)
        if len(added) == 4:
            raise KeyboardInterrupt
        add(*arguments, **options)

    monkeypatch.setattr(statistics, "SAVE_EVERY", 2)
    monkeypatch.setattr(calibrate, "add_for_memory", counted)
    mone_command(*calibrated, f"out={tmp_path}", status=130)
    mone_command(*calibrated, f"out={tmp_path}")
    assert len(added) == 4 + 4
    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)


@torch.no_grad()
def test_with_the_papers_switches_the_last_memory_starts_to_write_and_lower_ones_are_silent(
    tmp_path, mone_command
):
    sizes = ("backbone.hidden_size=32", "backbone.steps=3", "memory.rank=8", "memory.alpha=8")
    sizes += ("init.samples=8", "data.validation_samples=2", "trainer.max_steps=1")
    frozen = ("optimizer.lr=1e-30", "trainer.accelerator=cpu")
    sizes += ("init.name=calibrated", "memory.adapted_layers=[1]", "init.rate=0.3")
    mone_command("train", "recipe=tiny-paper", *sizes, *frozen, f"out={tmp_path}")
    reader = mone.load(tmp_path)
    assert reader.model.memories[0].gate.abs().max() < 1e-6
    before, after = reader.unwritten(), reader.write("meteor 1234 zebra 1777")
    query = torch.nn.functional.normalize(torch.randn(1, 5, 2, 16), dim=-1)
    unwritten, written = (ops.read(memory.state[1].weights, query) for memory in (before, after))
    # Renormalising keeps each row's norm, so an output matrix of zeros would stay zero.
    assert unwritten.abs().max() < 1e-12 and written.abs().max() > 1e-6


@pytest.mark.parametrize("token_values", [False, True])
def test_copy_suppression_gives_a_token_the_opposite_of_its_stored_value(
    token_values, calibrated, tmp_path, mone_command
):
    keys = ("calibration.copy_suppression=true", f"memory.token_values={token_values}")
    # The first layer's input is the token's embedding, so both maps below can be given that.
    keys += ("memory.layers=[0]", "memory.adapted_layers=[0]", "calibration.lookback=false")
    mone_command(*calibrated, *keys, "trainer.max_steps=1", "optimizer.lr=1e-30", f"out={tmp_path}")
    model = mone.load(tmp_path).model
    memory = model.memories[0]

    def value_map(adapters):
        return adapters.up["v_proj"].weight @ adapters.down["v_proj"].weight

    tokens = model.backbone.model.embed_tokens.weight.T
    in_attention = value_map(model.adapters[0]) @ tokens
    from_memory = value_map(memory.entries) @ value_map(memory.own) @ tokens
    assert torch.cosine_similarity(in_attention, from_memory, 0).mean() < -0.9


def test_a_segment_may_be_shorter_than_the_overlap(calibrated, tmp_path, mone_command):
    mone_command(*calibrated, "memory.segment=16", f"out={tmp_path}")
    assert mone.load(tmp_path).write_tokens([[5] * 40]).segments == 3


def test_a_stored_calibration_opens():
    stored = statistics.Statistics(FIXTURES / "calibration.safetensors", "fixture")
    assert stored.done == {"memory": 3} and stored.moments["2.size"].tolist() == [[12, 6], [6, 3]]


def test_its_checkpoints_are_models_and_parents(calibrated, run, tmp_path, mone_command):
    halfway, last = map(Checkpoints(run / "checkpoints").path, (2, 4))
    mone_command(*calibrated, f"resume_from={halfway}", f"out={tmp_path / 'branch'}")
    torch.testing.assert_close(weights(tmp_path / "branch"), weights(run), rtol=0, atol=0)
    shutil.rmtree(tmp_path / "branch/model")
    unfinished = mone.load(tmp_path / "branch/checkpoints" / last.name)
    assert unfinished.fingerprint == mone.load(run).fingerprint
    frozen = (f"init_from={run}", "optimizer.lr=1e-30", "seed=1", f"out={tmp_path / 'child'}")
    said = mone_command(*calibrated, *frozen).err
    assert "(weights kept)" in said and "Calibrating" not in said
    for key, expected in weights(run).items():
        assert (weights(tmp_path / "child")[key] - expected).norm() <= 1e-4 * expected.norm()


def test_a_parent_of_another_shape_is_refused(calibrated, run, tmp_path, mone_command):
    keys = (f"init_from={run}", "memory.alpha=99", f"out={tmp_path}")
    assert "alpha" in mone_command(*calibrated, *keys, status=2).err


def test_a_run_resumes_with_the_statistics_that_its_checkpoints_are_in(
    calibrated, run, tmp_path, mone_command, monkeypatch
):
    shutil.copytree(
        run, copy := tmp_path / "run", ignore=shutil.ignore_patterns("model", "*4.ckpt")
    )
    monkeypatch.setattr(calibrate, "KEYS", {"seed"})  # so that their identity no longer matches
    monkeypatch.setattr(
        calibrate, "add_for_memory", lambda *_, **__: pytest.fail("Measured again.")
    )
    mone_command(*calibrated, f"out={copy}")
    torch.testing.assert_close(weights(copy), weights(run), rtol=0, atol=0)


def test_cached_activations_train_the_same_and_stay_within_their_limit(
    calibrated, run, tmp_path, mone_command, monkeypatch
):
    monkeypatch.setenv("PROTEUS_MONE_CACHE", str(tmp_path / "cache"))
    computed, run_layers = [], MoNe.run_layers

    def counted(model, tokens, *arguments, **options):
        is_the_caches = sys._getframe(1).f_code.co_name == "frozen_streams"
        computed.extend(tokens if is_the_caches else ())
        return run_layers(model, tokens, *arguments, **options)

    monkeypatch.setattr(MoNe, "run_layers", counted)
    # Ten examples' contexts and questions, and one further context for the swapped control.
    for name, segments in (("first", 10 + 10 + 1), ("second", 0)):
        computed.clear()
        mone_command(*calibrated, "activation_cache_gb=1", f"out={tmp_path / name}")
        assert len(computed) == segments
        assert history(tmp_path / name) == [pytest.approx(row, rel=1e-3) for row in history(run)]
    mone_command(*calibrated, "activation_cache_gb=1e-4", "seed=1", f"out={tmp_path / 'small'}")
    assert 0 < sum(f.stat().st_size for f in (tmp_path / "cache/activations").iterdir()) <= 1e5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("memory.adapted_layers=[0,1,2] activation_cache_gb=1", "cannot be cached"),
        ("memory.own_adapters=false", "needs memory.own_adapters=true"),
        ("memory.adapted_layers=[2]", "the layer below the first memory"),
        ("memory.adapted_layers=[1,2,3]", "would never train"),
        ("memory.key_lags=[0,1,2,3]", "no addresses to initialize"),
    ],
)
def test_what_cannot_work_is_refused(keys, message, calibrated, tmp_path, mone_command):
    assert message in mone_command(*calibrated, *keys.split(), f"out={tmp_path}", status=2).err


def test_a_few_calibrated_steps_of_the_real_recipe(tmp_path, mone_command):
    keys = ("init.samples=8", "data.batch_size=1", "data.validation_samples=1")
    keys += ("trainer.max_steps=6", "trainer.log_every_n_steps=1", "trainer.accelerator=cpu")
    backbone = f"backbone.name={downloaded(SMOLLM2)}"
    mone_command(
        "train",
        "recipe=cpu-ruler-aided",
        backbone,
        "data.haystack=manual",
        *keys,
        f"out={tmp_path}",
    )
    first, *_, last = history(tmp_path)
    assert last["train/loss"] < first["train/loss"]
