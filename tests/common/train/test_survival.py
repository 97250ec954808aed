"""Kills, full disks, and sizes that do not fit."""

import random
import re
import time
from functools import partial

import pytest
import torch

from common.base.measure import peak_bytes
from common.data.tokenizer import Tokenizer
from common.runs.checkpoints import Checkpoints
from common.runs.folder import RunFolder
from proteus.footprint import activation_bytes
from proteus.train import build_model
from tests.forking import files_of_at_most, finish, start
from tests.helpers import composer, history, random_ids, wait_for, weights


@pytest.mark.parametrize("program", ["proteus", pytest.param("mone", marks=pytest.mark.slow)])
def test_twenty_kills_change_nothing(program, micro, quick, tmp_path):
    arguments = (*micro, "model=hope") if program == "proteus" else quick
    arguments += ("trainer.max_steps=100", "checkpoint.every=2", "trainer.log_every_n_steps=1")
    whole, cut, log = tmp_path / "whole", tmp_path / "cut", tmp_path / "log"
    finish([start(program, (*arguments, f"out={whole}"), log)], log)

    def changed(path, since):
        return path.exists() and path.stat().st_mtime_ns > since

    def saving(since):
        try:
            return any(changed(path, since) for path in cut.glob("checkpoints/.*.partial"))
        except FileNotFoundError:
            return False

    def has_passed(steps):
        return checkpoints.steps()[-1:] > steps

    checkpoints = Checkpoints(cut / "checkpoints")
    generator, while_saving = random.Random(0), 0
    for kill in range(20):
        since = time.time_ns()
        process = start(program, (*arguments, f"out={cut}"), log)
        if kill % 4 == 0:  # anywhere in the start-up
            time.sleep(generator.uniform(0, 0.3))
        elif kill % 2:
            wait_for(partial(saving, since), pause=0)
        else:
            wait_for(partial(has_passed, checkpoints.steps()[-1:]))
            time.sleep(generator.uniform(0, 0.1))
        process.kill()
        finish([process], log, -9)
        while_saving += saving(since)
    assert while_saving >= 1 and 0 < checkpoints.newest() < 100
    finish([start(program, (*arguments, f"out={cut}"), log)], log)
    torch.testing.assert_close(weights(cut), weights(whole), rtol=0, atol=0)
    assert history(cut) == history(whole)


def test_a_full_disk_leaves_the_checkpoint_before(micro, tmp_path, proteus_command):
    out, log = tmp_path / "run", tmp_path / "log"
    arguments = (*micro, "model=comba", "checkpoint.every=10", f"out={out}")
    proteus_command(*arguments)
    expected = weights(out), history(out)
    (out / "checkpoints/step-00000020.ckpt").unlink()
    RunFolder(out).update_record(status="running")
    full = start("proteus", arguments, log, before=partial(files_of_at_most, 100_000))
    said = finish([full], log, 1)
    assert "cannot be written" in said and "Traceback" not in said
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-00000010.ckpt"]
    assert "10/20" in proteus_command(*arguments).err
    torch.testing.assert_close(weights(out), expected[0], rtol=0, atol=0)
    assert history(out) == expected[1]


def test_of_two_launches_at_once_one_trains(finished_run, micro, tmp_path):
    arguments, log = (*micro, "schedule.blocks=4", f"out={tmp_path / 'run'}"), tmp_path / "log"
    launches = [start("proteus", arguments, log) for _ in range(2)]
    for launch in launches:
        launch.join(300)
    assert sorted(launch.exitcode for launch in launches) in ([0, 2], [0, 0])
    assert history(tmp_path / "run") == history(finished_run)


@pytest.mark.parametrize(
    "size",
    [
        "data.context=16777216 data.batch_size=4096 data.micro_batch_size=4096",
        "model.num_hidden_layers=4096 model.hidden_size=16384",
        "model.num_hidden_layers=64 model.hidden_size=65536",
    ],
)
def test_what_cannot_fit_is_refused_at_once(size, micro, tmp_path, proteus_command):
    refusal = proteus_command(*micro, *size.split(), f"out={tmp_path}", status=2).err
    assert " GB, and this cpu has " in refusal


@pytest.mark.parametrize("name", ["titans", "comba", "transformer"])
@pytest.mark.parametrize("recompute", ["true", "false"])
def test_the_estimate_of_activations_is_near_a_real_steps(name, recompute):
    keys = [f"model={name}", f"activation_checkpointing={recompute}", "schedule.blocks=1"]
    config = composer("proteus").load(keys)
    model, tokens = build_model(config, Tokenizer("bytes")), random_ids(4, 256)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    real = peak_bytes(lambda: model.score(tokens, tokens).loss.backward(), tokens.device)
    assert activation_bytes(model, 4, 256, False) == pytest.approx(real, rel=0.3)


def test_a_dry_run_sizes_a_job_for_devices_that_are_not_here(
    tmp_path, proteus_command, mone_command
):
    def sizes(result):
        return {k: float(v) for k, v in re.findall(r"  (\w+) +([\d.]+) GB", result.out)}

    job = ("train", "size=125m", "tokenizer=bytes", "dry_run=true", f"out={tmp_path / 'run'}")
    job += ("trainer.accelerator=cuda", "trainer.devices=8", "trainer.num_nodes=2")
    ddp, fsdp = (sizes(proteus_command(*job, f"trainer={name}")) for name in ("ddp", "fsdp"))
    assert ddp["optimizer"] == pytest.approx(8 * 12 * 12 * 768**2 / 1e9, rel=0.03)
    assert fsdp["optimizer"] == pytest.approx(ddp["optimizer"] / 16, abs=0.01)
    assert fsdp["activations"] == ddp["activations"] > 1
    tiny = (
        "train",
        "recipe=tiny",
        "dry_run=true",
        "data.context=4096",
        f"out={tmp_path / 'run'}",
    )
    assert sizes(mone_command(*tiny))["activations"] > 0.1
    assert not list(tmp_path.iterdir())
