import json
import math
import os
import shutil
import signal

import pytest
import torch

from common.data.batches import Batches
from common.data.tokenizer import Tokenizer
from common.runs.folder import RunFolder
from common.tasks.building import build_source
from common.train.module import TrainingModule
from proteus.layers.feedforward import MLP
from proteus.model import ProteusForCausalLM
from proteus.schema.training import TrainConfig
from proteus.train import build_model
from tests.helpers import MODELS, documents, history, python, snapshot, weights, write_jsonl


def at_step(monkeypatch, step, action):
    begin_step = ProteusForCausalLM.begin_step

    def hooked(model, now):
        begin_step(model, now)
        if now == step:
            action(model)

    monkeypatch.setattr(ProteusForCausalLM, "begin_step", hooked)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_in_a_runs_last_step_stops_the_jobs_after_it(
    tmp_path, monkeypatch, proteus_command
):
    at_step(monkeypatch, 3, terminate)
    keys = "scale=smoke", "trainer.accelerator=cpu", f"out={tmp_path}"
    proteus_command("reproduce", "figure4", *keys, status=143)
    (run,) = (tmp_path / "runs").iterdir()
    assert RunFolder(run).is_finished()


def test_a_run_folder(finished_run):
    record, rows = RunFolder(finished_run).record(), RunFolder(finished_run).metrics()
    assert (record["format"], record["status"]) == (1, "done")
    assert record["parameters"] == sum(x.numel() for x in weights(finished_run).values())
    assert record["versions"]["torch"] and record["data_fingerprint"] and record["hardware"]
    assert [row["step"] for row in rows] == [5, 10, 15, 20]
    keys = {"train/loss", "val/loss", "tokens_per_second", "learning_rate", "grad_norm"}
    assert keys <= rows[-1].keys() and "mfu" not in rows[-1]


def test_the_loop_is_a_plain_torch_loop(finished_run):
    config, tokenizer = RunFolder(finished_run).config_as(TrainConfig), Tokenizer("bytes")
    source = build_source(config.data)
    source.prepare(tokenizer, 80)
    torch.manual_seed(0)
    model, batches = (
        build_model(config, tokenizer),
        Batches(source, seed=0, batch_size=4, micro_batch_limit=4),
    )
    optimizer = torch.optim.AdamW(model.parameter_groups(), betas=(0.9, 0.95), weight_decay=0.1)

    def loss(batch):
        logits = model(batch.input_ids).logits
        return torch.nn.functional.cross_entropy(logits.mT, batch.targets)

    for step, batch in enumerate(batches.training(range(20))):
        cosine = 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / 18))
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * ((step + 1) / 2 if step < 2 else cosine)
        optimizer.zero_grad()
        (last := loss(batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    validation = sum(map(loss, batches.validation())) / 2
    row = history(finished_run)[-1]
    actual = [row["train/loss"], row["grad_norm"], row["val/loss"]]
    assert actual == pytest.approx([last.item(), norm.item(), validation.item()], abs=1e-3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_every_model_learns_more_than_the_frequency_of_each_byte(
    name, precision, micro, corpus, tmp_path, proteus_command
):
    settings = (f"model={name}", f"trainer.precision={precision}", "trainer.max_steps=40")
    proteus_command(*micro, *settings, "data.context=32", f"out={tmp_path}")
    counts = torch.tensor(list("".join(documents(300)).encode())).bincount()
    entropy = torch.distributions.Categorical(counts).entropy()
    assert history(tmp_path)[-1]["val/loss"] < 0.7 * entropy


def test_accumulation_leaves_the_losses_unchanged(micro, tmp_path, proteus_command):
    arguments = (*micro, "model=hope", "trainer.max_steps=10", "data.validation_samples=3")
    proteus_command(*arguments, f"out={tmp_path / 'whole'}")
    proteus_command(*arguments, "data.micro_batch_size=1", f"out={tmp_path / 'pieces'}")
    expected = [pytest.approx(row, abs=1e-4) for row in history(tmp_path / "whole")]
    assert history(tmp_path / "pieces") == expected


@pytest.mark.parametrize("name", ["titans", "hope"])
def test_a_signal_saves_and_the_same_command_resumes_exactly(
    name, micro, tmp_path, proteus_command, monkeypatch
):
    """Step 7 is inside two of Hope's periods, and the signal comes before an accumulation ends."""
    arguments = (*micro, f"model={name}", "data.micro_batch_size=2", "trainer.max_steps=12")
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    proteus_command(*arguments, f"out={whole}")
    at_step(monkeypatch, 7, terminate)
    assert "step 7" in proteus_command(*arguments, f"out={cut}", status=143).err
    assert RunFolder(cut).record()["status"] == "interrupted"
    proteus_command(*arguments, "checkpoint.every=3", f"out={cut}")
    torch.testing.assert_close(weights(cut), weights(whole), rtol=0, atol=0)
    assert history(cut) == history(whole)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_run_that_died_while_saving_resumes(micro, tmp_path, proteus_command, damaged):
    arguments = (*micro, "model=comba", "checkpoint.every=6", f"out={tmp_path}")
    proteus_command(*arguments)
    expected = weights(tmp_path), history(tmp_path)
    older, newest = sorted((tmp_path / "checkpoints").iterdir())
    shutil.rmtree(tmp_path / "model")
    RunFolder(tmp_path).update_record(status="running")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    if damaged:
        newest.write_bytes(newest.read_bytes()[:-100])
    assert (older.name, newest.name) == ("step-00000018.ckpt", "step-00000020.ckpt")
    assert ("is damaged" in proteus_command(*arguments).err) == damaged
    torch.testing.assert_close(weights(tmp_path), expected[0], rtol=0, atol=0)
    assert history(tmp_path) == expected[1]


def test_a_finished_run_is_left_alone(finished_run, micro, proteus_command, monkeypatch):
    monkeypatch.setattr(TrainingModule, "training_step", None)
    before, arguments = snapshot(finished_run), (*micro, f"out={finished_run}")
    again = proteus_command(*arguments, "schedule.blocks=4", "trainer.log_every_n_steps=1")
    assert f"val/loss {history(finished_run)[-1]['val/loss']:.4f}" in again.out
    refused = proteus_command(*arguments, "seed=1", status=2).err
    assert "schedule.blocks: 4 there, 16 here" in refused and "seed: 0 there, 1 here" in refused
    assert snapshot(finished_run) == before


def test_a_changed_corpus_does_not_resume(micro, tmp_path, proteus_command, monkeypatch):
    path, out = write_jsonl(tmp_path / "a.jsonl", documents(50)), tmp_path / "run"
    arguments = (*micro, "model=comba", f"data.path={path}", f"out={out}")
    at_step(monkeypatch, 2, terminate)
    proteus_command(*arguments, status=143)
    write_jsonl(path, documents(51))
    before = snapshot(out / "checkpoints"), RunFolder(out).record()
    assert "has changed" in proteus_command(*arguments, status=2).err
    assert (snapshot(out / "checkpoints"), RunFolder(out).record()) == before
    write_jsonl(path, documents(50))
    proteus_command(*arguments)


def test_a_diverged_run_fails_and_keeps_its_checkpoint(
    micro, tmp_path, proteus_command, monkeypatch
):
    at_step(monkeypatch, 5, lambda model: model.lm_head.weight.data.fill_(torch.inf))
    result = proteus_command(*micro, "checkpoint.every=2", f"out={tmp_path}", status=1)
    assert "not finite at step 5" in result.err
    assert RunFolder(tmp_path).record()["status"] == "failed"
    saved = torch.load(tmp_path / "checkpoints/step-00000004.ckpt", weights_only=True)
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())


def test_a_last_step_that_ruins_the_model_is_a_failure(micro, tmp_path, proteus_command):
    arguments = (*micro, "optimizer.lr=1e20", "trainer.max_steps=1", f"out={tmp_path}")
    assert "validation loss is not finite" in proteus_command(*arguments, status=1).err
    assert not (tmp_path / "model").exists()


def test_a_deleted_model_is_rebuilt(finished_run, micro, tmp_path, proteus_command):
    run = shutil.copytree(finished_run, tmp_path / "run")
    shutil.rmtree(run / "model")
    proteus_command(*micro, "schedule.blocks=4", f"out={run}")
    torch.testing.assert_close(weights(run), weights(finished_run), rtol=0, atol=0)


def test_activation_checkpointing_recomputes_and_changes_nothing(
    finished_run, micro, tmp_path, proteus_command, monkeypatch
):
    calls, forward = [], MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda *x: calls.append(None) or forward(*x))
    proteus_command(*micro, "schedule.blocks=4", "activation_checkpointing=true", f"out={tmp_path}")
    assert len(calls) == 2 * (2 * 20 + 2)  # layers x (passes x steps + validation batches)
    torch.testing.assert_close(weights(tmp_path), weights(finished_run))


def test_a_second_launch_is_refused(micro, tmp_path, proteus_command):
    with RunFolder(tmp_path).locked():
        assert "Another process" in proteus_command(*micro, f"out={tmp_path}", status=2).err


def test_wandb_with_no_key_logs_offline(micro, tmp_path):
    env = {key: value for key, value in os.environ.items() if not key.startswith("WANDB")}
    env |= {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    arguments = (*micro, "model=comba", "logger=wandb", f"out={tmp_path / 'run'}")
    assert "logging offline" in python("-m", "proteus", *arguments, env=env, input="").stderr
    run_id = json.loads((tmp_path / "run/run.json").read_text())["id"]
    (log,) = tmp_path.glob(f"run/wandb/offline-run-*/run-{run_id}.wandb")
    assert b"val/loss" in log.read_bytes()
