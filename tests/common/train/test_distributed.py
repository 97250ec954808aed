"""Real processes over gloo."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from common.eval.ranks import Ranks
from common.runs.folder import RunFolder
from common.runs.results import Results
from common.train.loop import Training
from tests.forking import finish, free_port, start, start_ranks
from tests.helpers import ROOT, composer, history, wait_for, weights

TWO = ("trainer.devices=2", "data.validation_samples=3")


@pytest.fixture
def command_of(micro, quick):
    def command(name):
        if name == "mone":
            return "mone", (*quick, "trainer.log_every_n_steps=2", "optimizer.lr=1e-3")
        return "proteus", (
            *micro,
            *f"model={name}".split(),
            "trainer.max_steps=10",
            TWO[1],
            "schedule.blocks=" + "14"[name != "transformer"],
        )

    return command


def run(program, arguments, out, strategy=None):
    log = out.with_suffix(".log")
    if strategy is None:
        return finish([start(program, (*arguments, f"out={out}"), log)], log)
    given = (*arguments, f"trainer={strategy}", *TWO, f"out={out}")
    return finish(start_ranks(program, given, log), log)


def losses(out):
    keys = ("step", "train/loss", "val/loss")
    return [{key: row[key] for key in keys if key in row} for row in history(out)]


def require_same_training(actual, expected):
    assert losses(actual) == [pytest.approx(row, abs=1e-4) for row in losses(expected)]
    norms = [[row["grad_norm"] for row in history(run)] for run in (actual, expected)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    torch.testing.assert_close(weights(actual), weights(expected), atol=2e-3, rtol=0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "strategies"),
    [
        *((name, "ddp fsdp") for name in ("titans", "hope", "mone")),
        *((name, "ddp") for name in ("comba", "swla")),
        *(slow(name, "fsdp") for name in ("comba", "swla")),
        *(
            slow(name, "ddp fsdp")
            for name in ("transformer", "retnet", "deltanet", "gated_deltanet")
        ),
        slow("kda data.reset_documents=true", "ddp fsdp"),
    ],
)
def test_two_processes_give_the_losses_of_one(name, strategies, command_of, tmp_path):
    program, arguments = command_of(name)
    run(program, arguments, tmp_path / "one")
    for strategy in strategies.split():
        more = ("data.micro_batch_size=1", "activation_checkpointing=true")
        assert (
            run(program, (*arguments, *more), tmp_path / strategy, strategy).count("val/loss") == 1
        )
        require_same_training(tmp_path / strategy, tmp_path / "one")


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("titans", "fsdp"),
        ("mone", "ddp"),
        *(slow(n, "ddp") for n in ("titans", "comba", "swla", "hope")),
        slow("hope", "fsdp"),
        slow("mone", "fsdp"),
    ],
)
def test_two_processes_learn_in_bfloat16(name, strategy, command_of, tmp_path):
    program, arguments = command_of(name)
    arguments += ("trainer.precision=bf16-mixed", "trainer.max_steps=30", "optimizer.lr=1e-2")
    arguments += (
        "trainer.val_check_interval=2",
        # The default initialization, as eight examples are too few to fit one to the answers.
        *(("data.context=64", "init.name=backbone") if name == "mone" else ("data.context=32",)),
    )
    run(program, arguments, tmp_path / "run", strategy)
    first, *_, last = (row["val/loss"] for row in history(tmp_path / "run") if "val/loss" in row)
    assert last < (0.95 if name == "mone" else 0.6) * first


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("hope", "fsdp", None),
        ("hope", None, "fsdp"),
        ("titans", "ddp", None),
        slow("mone", "fsdp", "fsdp"),
    ],
)
def test_a_run_resumes_on_other_devices(name, before, after, command_of, tmp_path):
    """Step 5 is inside two of Hope's periods."""
    program, arguments = command_of(name)
    arguments += ("checkpoint.every=5", "trainer.max_steps=10")
    run(program, arguments, tmp_path / "whole")
    run(program, arguments, cut := tmp_path / "cut", before)
    (cut / "checkpoints/step-00000010.ckpt").unlink()
    RunFolder(cut).update_record(status="running")
    assert "5/10" in run(program, arguments, cut, after)
    require_same_training(cut, tmp_path / "whole")


def test_muon_on_two_processes_trains_and_resumes_as_on_one(command_of, tmp_path):
    """Both sum the same two gradients, as Muon's bfloat16 would magnify any other rounding."""
    program, arguments = command_of("comba")
    arguments += ("optimizer.name=muon", "checkpoint.every=5")
    arguments += ("data.batch_size=2", "data.micro_batch_size=1")
    run(program, arguments, tmp_path / "one")
    run(program, arguments, two := tmp_path / "two", "ddp")
    require_same_training(two, tmp_path / "one")
    expected = weights(two)
    (two / "checkpoints/step-00000010.ckpt").unlink()
    RunFolder(two).update_record(status="running")
    assert "5/10" in run(program, arguments, two, "ddp")
    torch.testing.assert_close(weights(two), expected, rtol=0, atol=0)


def test_only_rank_0_verifies_and_the_others_start_where_it_does(command_of, tmp_path):
    program, arguments = command_of("comba")
    arguments += ("checkpoint.every=5",)
    run(program, arguments, out := tmp_path / "run", "ddp")
    expected = history(out)
    (out / "checkpoints/step-00000010.ckpt").write_bytes(b"cut")
    RunFolder(out).update_record(status="running")
    said = run(program, arguments, out, "ddp")
    assert "5/10" in said and history(out) == expected
    assert said.count("is damaged") == 2  # before the data is prepared, and under the lock


def test_no_rank_ends_before_the_model_is_written(command_of, tmp_path):
    program, arguments = command_of("comba")
    out, log = tmp_path / "run", tmp_path / "log"
    arguments += ("trainer=ddp", *TWO, f"out={out}")
    ranks = start_ranks(program, arguments, log, before=_save_models_slowly)
    finish(ranks[1:], log)
    assert RunFolder(out).is_finished()
    finish(ranks, log)


def _save_models_slowly():
    save = Training._save_model
    Training._save_model = lambda *arguments: time.sleep(2) or save(*arguments)


def test_a_late_rank_ends_well_if_a_pilot_has_deleted_the_run(command_of, tmp_path):
    program, arguments = command_of("comba")
    out, log = tmp_path / "run", tmp_path / "log"
    arguments += ("trainer=ddp", *TWO, f"out={out}")
    finish(start_ranks(program, arguments, log, before=_delete_a_run_once_it_is_free), log)
    assert not out.exists()


def _delete_a_run_once_it_is_free():
    is_locked = RunFolder.is_locked

    def until_deleted(run):
        if os.environ["SLURM_PROCID"] == "0" or not run.is_finished():
            return is_locked(run)
        wait_for(lambda: not is_locked(run))
        time.sleep(0.5)  # rank 0 reads its last metrics
        shutil.rmtree(run.path)
        return False

    RunFolder.is_locked = until_deleted


def test_a_rank_whose_peer_is_killed_names_the_cause(micro, tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    arguments = (*micro, "model=comba", "trainer.max_steps=9999", "trainer=ddp", *TWO, f"out={out}")
    ranks = start_ranks("proteus", arguments, log)
    wait_for(RunFolder(out).metrics)
    ranks[1].kill()
    said = finish(ranks[:1], log, 1)
    assert "lost contact" in RunFolder(out).record()["error"] and "Traceback" not in said


def test_an_evaluation_whose_peer_is_killed_names_the_cause(finished_run, tmp_path):
    arguments = ("eval", f"run={finished_run}", "eval=perplexity", f"out={tmp_path}")
    arguments += ("trainer=ddp", "trainer.devices=2")
    ranks = start_ranks("proteus", arguments, log := tmp_path / "log", before=_lose_rank_1)
    said = finish(ranks[:1], log, 1)
    assert "lost contact" in said and "Traceback" not in said


def _lose_rank_1():
    if os.environ["SLURM_PROCID"] == "1":
        Ranks.gather = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("warning", [signal.SIGUSR1, signal.SIGUSR2])
def test_slurms_warning_to_one_rank_saves_and_stops_all(warning, micro, tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    arguments = (*micro, "model=comba", "trainer.max_steps=9999", "trainer=ddp", *TWO, f"out={out}")
    ranks = start_ranks("proteus", arguments, log)
    wait_for(RunFolder(out).metrics)
    os.kill(ranks[1].pid, warning)
    finish(ranks[:1], log, 143)
    finish(ranks[1:], log, 0)
    assert RunFolder(out).record()["status"] == "interrupted"
    assert len(list(out.glob("checkpoints/*.ckpt"))) == 1


def test_ranks_that_the_trainer_does_not_expect_are_refused(micro, tmp_path):
    ranks = start_ranks(
        "proteus",
        (*micro, "trainer=ddp", "trainer.devices=4", f"out={tmp_path / 'run'}"),
        tmp_path / "log",
    )
    assert "started 2 processes" in finish(ranks, tmp_path / "log", 2)


def test_mone_shards_an_evaluation_with_fewer_examples_than_devices(
    mone_run, tmp_path, mone_command
):
    arguments = ("eval", f"run={mone_run}", "eval.controls=true", "device=cpu", "eval.tasks=fwe")
    for count in (1, 3):
        one, two, log = tmp_path / f"one{count}", tmp_path / f"two{count}", tmp_path / "log"
        mone_command(*arguments, f"eval.samples={count}", f"out={one}")
        given = (*arguments, f"eval.samples={count}", "trainer.devices=2", f"out={two}")
        finish(start_ranks("mone", given, log), log)
        assert Results(two).rows() == Results(one).rows()
        for row in Results(two).rows():
            assert Results(two).samples(row) == Results(one).samples(row) and row["n"] == count


@pytest.mark.parametrize(
    "name", [slow("titans"), slow("mone"), slow("hope"), slow("comba"), slow("swla")]
)
def test_two_torchrun_nodes(name, command_of, tmp_path):
    program, arguments = command_of(name)
    run(program, arguments, tmp_path / "one")
    shared = {
        "NODES": "2",
        "DEVICES": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    shared |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shared |= {"PROTEUS_MONE_CACHE": str(tmp_path / "cache")}  # both nodes begin with nothing
    command = [
        ROOT / "scripts/torchrun.sh",
        program,
        *arguments,
        "trainer=ddp",
        f"out={tmp_path / 'two'}",
    ]
    nodes = [
        subprocess.Popen(command, env=os.environ | shared | {"NODE_RANK": rank}) for rank in "01"
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    require_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("verb", ["train", "eval"])
def test_a_device_count_that_is_not_the_launchers_is_refused(
    verb, quick, mone_run, tmp_path, mone_command, monkeypatch
):
    launched = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "RANK": "0", "LOCAL_RANK": "0"}
    for name, value in launched.items():
        monkeypatch.setenv(name, value)
    arguments = quick if verb == "train" else ("eval", f"run={mone_run}", "device=cpu")
    result = mone_command(*arguments, "trainer.devices=2", f"out={tmp_path / 'out'}", status=2)
    assert "started 4 processes, and the trainer expects 2" in result.err
    assert not (tmp_path / "out").exists()


def test_the_slurm_script_requeues_only_a_run_that_was_stopped(tmp_path):
    for name, body in (("srun", 'echo "$@"; exit "$STATUS"'), ("scontrol", 'echo scontrol "$@"')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NUM_NODES": "4", "SLURM_NTASKS_PER_NODE": "8", "SLURM_JOB_ID": "7"}
    for status in (0, 1, 138, 143):
        environment = job | {"STATUS": str(status), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [ROOT / "scripts/slurm.sh", "proteus", "train", "recipe=paper"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == status
        assert ("scontrol requeue 7" in result.stdout) == (status > 1)
    trainer = composer("proteus").compose(result.stdout.splitlines()[0].split()[3:])["trainer"]
    assert (trainer["num_nodes"], trainer["devices"], trainer["strategy"]) == (4, 8, "ddp")


@pytest.mark.parametrize(
    "how",
    [
        slow("trainer=ddp trainer.devices=2"),
        slow("hydra/launcher=submitit_local hydra.launcher.timeout_min=9"),
    ],
)
def test_a_sweep_runs_each_job_once_with_its_own_config(how, micro, tmp_path, proteus_command):
    out = tmp_path / "a ${b}, (c)"
    sweep = ("-m", "schedule.blocks=1,4", "model=comba", "trainer.max_steps=5", *how.split())
    proteus_command(*micro, *sweep, f"out={out}")
    runs = sorted(path.parent for path in out.glob("*/run.json"))
    assert [run.name for run in runs] == ["schedule.blocks=1", "schedule.blocks=4"]
    assert [RunFolder(run).config()["schedule"]["blocks"] for run in runs] == [1, 4]
    assert [[row["step"] for row in history(run)] for run in runs] == [[5], [5]]
    assert history(runs[0]) != history(runs[1])
    assert RunFolder(runs[0]).record()["hardware"]["devices"] == 1 + ("ddp" in how)


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_process(micro, tmp_path):
    sweep = (*micro, "-m", "seed=0,1", "trainer.max_steps=99999", f"out={tmp_path}")
    parent, job = start("proteus", sweep, tmp_path / "log"), RunFolder(tmp_path / "seed=0")
    wait_for(job.metrics)
    parent.kill()
    time.sleep(2)
    with job.locked():
        assert not (tmp_path / "seed=1").exists()
