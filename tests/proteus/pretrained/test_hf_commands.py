"""`train hf=` and `eval hf=`, and the other commands on what they write."""

import csv
import json
import math
import shutil

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import proteus
from common.base.loss import IGNORED
from common.report.runs import Run
from common.runs.folder import RunFolder
from common.runs.results import Results
from proteus.cli import main
from proteus.pretrained.trainable import Continued
from tests.helpers import history, python, random_ids, train_config, weights
from tests.small_models import hybrid, save_hybrid, save_model, small_tokenizer, with_vision_tower

SHORT = ("trainer.max_steps=4", "checkpoint.every=2", "trainer.log_every_n_steps=1")
IDS = random_ids(1, 40)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hf") / "my-qwen", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def train(micro, base):
    return (*micro, *SHORT, f"hf={base}")


@pytest.fixture(scope="module")
def run(tmp_path_factory, train):
    out = tmp_path_factory.mktemp("runs") / "a"
    assert main([*train, "schedule.blocks=8", f"out={out}"]) == 0
    return out


def logits(path):
    return proteus.load(path)[0](IDS).logits


def cut_off(run, copy):
    """Return a copy of `run` as it was at step 2."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("model", "step-*4.ckpt"))
    RunFolder(copy).update_record(status="interrupted")
    return copy


def test_training_starts_from_the_pretrained_weights(proteus_command, train, base, tmp_path):
    proteus_command(*train, "optimizer.lr=1e-12", "trainer.max_steps=1", f"out={tmp_path}")
    expected = proteus.attach(AutoModelForCausalLM.from_pretrained(base), blocks=16, horizon=64)
    model, tokenizer = proteus.load(tmp_path)
    assert_close(model(IDS).logits, expected(IDS).logits)
    assert tokenizer.get_vocab() == small_tokenizer("byte_level", False).get_vocab()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "blocks"),
    [("qwen3_5_text", 1), ("qwen3_5_moe_text", 16), ("qwen3_next", 1), ("olmo_hybrid", 16)],
)
def test_each_family_trains_from_its_released_layout(
    proteus_command, train, kind, blocks, tmp_path
):
    tokenizer, base, out = small_tokenizer("byte_level", False), tmp_path / "base", tmp_path / "out"
    model = hybrid(kind, len(tokenizer) + 7)
    released = with_vision_tower(model) if kind.startswith("qwen3_5") else model
    released.bfloat16().save_pretrained(base)
    tokenizer.save_pretrained(base)
    still = ("optimizer.lr=1e-12", "trainer.max_steps=1", "trainer.precision=bf16-mixed")
    proteus_command(*train, f"hf={base}", f"schedule.blocks={blocks}", *still, f"out={out}")
    last = out / "checkpoints/step-00000001.ckpt"
    proteus_command("export", f"run={last}", f"out={tmp_path / 'export'}")
    original = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    expected = proteus.attach(original, blocks=blocks, horizon=64)(IDS).logits
    for path in (out, last, tmp_path / "export"):
        assert_close(logits(path), expected)


def test_a_run_learns_and_names_its_model(run):
    losses = [row["train/loss"] for row in history(run)]
    assert losses[-1] < losses[0]
    assert RunFolder(run).config()["model"] == {"name": "my-qwen", "mixer": "hf"}


def test_the_default_learning_rate_suits_a_pretrained_model():
    config = train_config("hf=Qwen/Qwen3.5-0.8B")
    assert (config.optimizer.lr, config.out) == (3e-5, "runs/Qwen3.5-0.8B-blocks16-seed0")


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("muon", marks=pytest.mark.slow)])
def test_a_run_resumes_exactly(proteus_command, train, run, optimizer, tmp_path):
    command, whole = (*train, "schedule.blocks=8", f"optimizer.name={optimizer}"), run
    if optimizer == "muon":
        proteus_command(*command, f"out={(whole := tmp_path / 'whole')}")
        assert history(whole) != history(run)
    resumed = cut_off(whole, tmp_path / "resumed")
    proteus_command(*command, f"out={resumed}")
    assert history(resumed) == history(whole)
    assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_checkpoints_exports_and_children_keep_the_schedule(
    proteus_command, run, base, corpus, tmp_path
):
    expected, export, moved = logits(run), tmp_path / "export", base.with_name("moved")
    base.rename(moved)  # none of them needs the original
    try:
        assert torch.equal(logits(run / "checkpoints/step-00000004.ckpt"), expected)
        proteus_command("export", f"run={run}", f"out={export}")
        assert torch.equal(AutoModelForCausalLM.from_pretrained(export)(IDS).logits, expected)
        assert "8 blocks, uniform, over 64 positions" in (export / "README.md").read_text()
        still = ("optimizer.lr=1e-12", "trainer.max_steps=1", "data.batch_size=2")
        for name, parent in {"b": run, "c": export}.items():
            data = ("data=local", f"data.path={corpus}", "data.validation_samples=2")
            proteus_command("train", f"init_from={parent}", *data, *still, f"out={tmp_path / name}")
            assert_close(logits(tmp_path / name), expected)
        branch = f"resume_from={run}/checkpoints/step-00000002.ckpt"
        proteus_command("train", branch, f"out={tmp_path / 'd'}")
        assert torch.equal(logits(tmp_path / "d"), expected)
    finally:
        moved.rename(base)


def test_a_run_is_scored_and_prompted_with_its_schedule(proteus_command, run, tmp_path):
    command = ("eval", f"run={run}", "eval.samples=8", f"out={tmp_path}")
    proteus_command(*command)
    proteus_command(*command, "schedule.horizon=512")
    proteus_command(*command, "eval=openings", "eval.lengths=[8,9]")
    rows = Results(tmp_path).rows()
    plain, stretched = (row["value"] for row in rows if row["metric"] == "perplexity")
    assert math.log(plain) == pytest.approx(history(run)[-1]["val/loss"], abs=1e-4)
    assert stretched != plain
    assert [row["value"] for row in rows if row["metric"] == "open"] == [1 / 8, 2 / 8]
    said = proteus_command("generate", f"run={run}", "prompt=the", "max_new_tokens=3")
    assert said.out.startswith("the")


def test_stored_scores_depend_on_the_attached_schedule(
    proteus_command, base, corpus, run, tmp_path
):
    def score(model, *schedule):
        text = (f"data.path={corpus}", "eval.lengths=64", "eval.samples=2")
        return proteus_command("eval", f"hf={model}", *text, *schedule, f"out={tmp_path}").out

    assert score(base) == score(base, "schedule.blocks=1")
    masked = [
        score(base, "schedule.blocks=8"),
        score(base, "schedule.blocks=8", "schedule.horizon=64"),
        score(base, "schedule.blocks=8", "schedule.horizon=64", "schedule.axis=values"),
    ]
    assert len({score(base), *masked}) == 4
    saved = score(run / "model")
    assert saved == score(run / "model", "schedule.blocks=8")
    assert saved != score(run / "model", "schedule.blocks=1")


def test_a_sweep_without_training_is_paired_with_its_baseline(
    proteus_command, base, corpus, tmp_path
):
    text = (f"data.path={corpus}", "eval.lengths=64", "eval.samples=2")
    jobs = ("schedule.blocks=1", "schedule.blocks=8")
    for job in jobs:  # as `-m` runs them, but with no new processes
        proteus_command("eval", f"hf={base}", job, *text, f"out={tmp_path / job}")
    proteus_command("report", tmp_path, "metrics=bits_per_byte")
    runs = (Run(tmp_path / job, job) for job in jobs)
    plain, masked = (run.row("perplexity", "bits_per_byte")["value"] for run in runs)
    with (tmp_path / "report/paired.csv").open() as file:
        rows = {row["figure"]: row for row in csv.DictReader(file)}
    assert float(rows["difference"]["value"]) == pytest.approx(masked - plain, rel=1e-4)
    assert masked != plain and rows["p"]["value"] and rows["p"]["runs"] == "my-qwen"
    assert "val/loss" not in (tmp_path / "report/sweep-schedule.blocks.csv").read_text()


def test_experts_are_trained_with_their_balancing_loss():
    model = Continued(hybrid("qwen3_next"), train_config("hf=a", "data.context=40"), end_id=0)
    targets = torch.cat([IDS[:, 1:], torch.tensor([[IGNORED]])], 1)
    score = model.score(IDS, targets)
    expected = model.model(IDS, labels=IDS, output_router_logits=True)
    assert_close((score.loss + score.penalty) / 39, expected.loss)
    assert_close(score.penalty / 39, model.model.config.router_aux_loss_coef * expected.aux_loss)
    assert model.eval().score(IDS, targets).penalty is None


@pytest.mark.parametrize("kind", ["qwen3_next", "olmo_hybrid"])
def test_with_resets_a_document_has_the_loss_and_gradients_that_it_has_alone(kind):
    config = train_config("hf=a", "data.context=40", "data.reset_documents=true")
    model, ids = Continued(hybrid(kind), config, end_id=255), IDS % 255
    ids[0, [5, 30, 34]] = 255
    targets = random_ids(1, 40, seed=1)
    packed = model.score(ids, targets).loss
    documents = zip(*(x.tensor_split([5, 30, 34], 1) for x in (ids, targets)), strict=True)
    alone = sum(
        cross_entropy(model.model(x).logits[0], y[0], reduction="sum") for x, y in documents
    )
    assert_close(packed, alone)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (packed, alone))
    assert_close(*gradients, atol=2e-3, rtol=1e-3)


def test_a_run_with_resets_is_scored_with_them(proteus_command, train, tmp_path):
    proteus_command(*train, "data.reset_documents=true", "trainer.max_steps=1", f"out={tmp_path}")
    proteus_command("eval", f"run={tmp_path}", "eval.samples=8")
    perplexity = next(r["value"] for r in Results(tmp_path).rows() if r["metric"] == "perplexity")
    assert math.log(perplexity) == pytest.approx(history(tmp_path)[-1]["val/loss"], abs=1e-4)


def test_a_dry_run_reads_no_weights(proteus_command, train, base, tmp_path):
    shutil.copytree(base, tmp_path / "a", ignore=shutil.ignore_patterns("*.safetensors"))
    command = (*train, f"hf={tmp_path / 'a'}", f"out={tmp_path / 'out'}")
    count = AutoModelForCausalLM.from_pretrained(base).num_parameters()
    said = proteus_command(*command, "dry_run=true").out
    assert f"{count:,} parameters" in said and "not estimated" in said
    assert "cannot be loaded" in proteus_command(*command, status=2).err


def test_missing_weights_are_not_filled_at_random(proteus_command, train, base, tmp_path):
    file = shutil.copytree(base, tmp_path / "a") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": False}))
    refused = proteus_command(*train, f"hf={file.parent}", f"out={tmp_path / 'out'}", status=2)
    assert "lack lm_head.weight" in refused.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train hf={llama}", "which is a llama model"),
        ("train hf={base}/nowhere", "there is no folder"),
        ("train hf={base} model=comba", "model= has no effect"),
        ("train hf={base} model.hidden_size=64", "model.hidden_size= has no effect"),
        ("train hf={base} tokenizer=bpe", "tokenizer= has no effect"),
        ("train hf={base} kernel=torch", "its own kernels"),
        ("train hf={base} init_from={base}", "either hf= or init_from="),
        ("train init_from={base}", "as hf="),
        ("train hf={base} schedule.blocks=200", "128 coordinates"),
        ("train hf={base} data.reset_documents=true trainer=fsdp", "under FSDP"),
        ("eval hf={llama} schedule.blocks=4", "which is a llama model"),
        ("eval hf={base} schedule.horizon=64", "has no schedule"),
        ("eval hf={base} schedule.axis=values", "Add schedule.blocks"),
        ("eval run={base} schedule.blocks=4", "given with hf="),
    ],
)
def test_what_cannot_work_is_refused(proteus_command, base, arguments, message, tmp_path):
    if "llama" in arguments:
        save_model(tmp_path / "llama", small_tokenizer("byte_level", False))
    arguments = arguments.format(base=base, llama=tmp_path / "llama").split()
    assert message in proteus_command(*arguments, f"out={tmp_path / 'out'}", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_devices_train_as_one(train, run, strategy, tmp_path):
    devices = (f"trainer={strategy}", "trainer.devices=2", "activation_checkpointing=true")
    python("-m", "proteus", *train, "schedule.blocks=8", *devices, f"out={tmp_path}")
    assert_close(logits(tmp_path), logits(run), atol=5e-3, rtol=0)


def test_an_export_names_its_base_model_and_carries_its_licence(
    proteus_command, micro, base, tmp_path, monkeypatch
):
    cached = tmp_path / "hub/models--acme--qwen"
    snapshot = shutil.copytree(base, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    (snapshot / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: acme/older\n---\n")
    (snapshot / "LICENSE").write_text("The terms.")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hf = "acme/qwen"
    for name in ("child", "grandchild"):
        run, export = tmp_path / name, tmp_path / f"{name}-export"
        proteus_command(*micro, "trainer.max_steps=1", f"hf={hf}", f"out={run}")
        proteus_command("export", f"run={run}", f"out={export}")
        card = (export / "README.md").read_text()
        assert "license: apache-2.0" in card and "base_model: acme/qwen" in card
        assert "the training of acme/qwen" in card
        assert (export / "LICENSE").read_text() == "The terms."
        hf = run / "model"
