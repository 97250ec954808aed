"""What makes a command start sooner must not change what it does."""

import gc
import os
import signal

import pytest
import torch

import mone.cli
import proteus.cli
from common.base import lazy
from common.cli.worker import can_fork
from common.cli.yaml_files import YamlFiles
from common.runs.failures import read_failures
from common.runs.folder import RunFolder
from common.train.loop import Training
from mone.schema.training import TrainConfig as MoneConfig
from proteus.cli import main
from proteus.schema.training import TrainConfig
from tests.helpers import ROOT, composer, python, weights

forks = pytest.mark.skipif(not can_fork(), reason="each job starts a new process here")


def test_a_report_imports_no_torch(finished_run, tmp_path):
    (tmp_path / "run").symlink_to(finished_run)
    code = "import sys, mone.verbs.report, proteus; proteus.run('report', sys.argv[1])"
    modules = python("-c", f"{code}; print(*sys.modules)", tmp_path).stdout.split()
    assert "matplotlib" in modules and not {"torch", "transformers"} & set(modules)


def test_a_library_call_leaves_the_garbage_collector_as_it_was():
    frozen = gc.get_freeze_count()
    with pytest.raises(ImportError), lazy.importing():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled() and gc.get_freeze_count() <= frozen


@pytest.mark.parametrize(
    ("schema", "overrides"),
    [
        (TrainConfig, "seed=1 model=comba optimizer.betas=[0.5,0.6] seed=2 schedule.horizon=null"),
        (TrainConfig, "recipe=paper data.context=${model.hidden_size} optimizer.lr=1e-3"),
        (TrainConfig, "size=micro trainer.devices=[0,1] trainer.precision='32-true' compile=true"),
        (MoneConfig, "recipe=tiny data.tasks=[fwe] data.values=5 memory.layers=[1] init.name=a"),
    ],
)
def test_plain_values_are_set_as_hydra_sets_them(schema, overrides):
    files, overrides = YamlFiles(schema), overrides.split()
    groups = [each for each in overrides if each.partition("=")[0] in files.groups]
    assert files.compose(overrides) == files._with_hydra(overrides)
    assert tuple(groups) in files._by_groups
    assert files.compose(groups) == files._with_hydra(groups)  # nothing is left of those values
    saved, plain = files.compose(groups), [each for each in overrides if each not in groups]
    assert files.compose(plain, saved) == files._with_hydra(plain, saved)
    assert saved == YamlFiles(schema).compose(groups) == files._with_hydra(groups)


def test_a_users_file_that_is_edited_is_read_again(tmp_path):
    (tmp_path / "recipe").mkdir()
    for seed in (1, 2):
        (tmp_path / "recipe/mine.yaml").write_text(f"# @package _global_\nseed: {seed}")
        assert composer("proteus", tmp_path).load(["recipe=mine"]).seed == seed


@forks
def test_a_job_that_is_killed_or_spoils_its_process_harms_no_other(
    micro, finished_run, tmp_path, monkeypatch
):
    prepare = Training.prepare

    def misbehave(training):  # a new process would not have this
        if training.config.seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if training.config.seed == 2:
            torch.set_default_dtype(torch.float64)
            raise RuntimeError("A fault.")
        prepare(training)

    monkeypatch.setattr(Training, "prepare", misbehave)
    assert main([*micro, "-m", "schedule.blocks=4", "seed=1,2,0", f"out={tmp_path}"]) == 1
    failures = {"seed=1": "It was killed by signal 9.", "seed=2": "Exit status 1."}
    assert read_failures(tmp_path) == failures
    torch.testing.assert_close(weights(tmp_path / "seed=0"), weights(finished_run), rtol=0, atol=0)


@forks
def test_a_job_can_use_threads_after_its_sweep_has(micro, tmp_path, proteus_command, monkeypatch):
    prepare = Training.prepare

    def with_threads(training):
        signal.alarm(60)  # which ends a job that hangs
        torch.ones(2**20).sum()
        torch.set_num_threads(1)
        prepare(training)

    monkeypatch.setattr(Training, "prepare", with_threads)
    torch.set_num_threads(2)
    try:
        torch.ones(2**20).sum()
        proteus_command(*micro, "-m", "trainer.max_steps=1", f"out={tmp_path}")
    finally:
        torch.set_num_threads(1)
    assert RunFolder(tmp_path).is_finished()


def test_the_benchmark_times_every_subcommand(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from verb_cases import Inputs, cases

    lines = [case.ours for case in cases(1, Inputs()).values() if isinstance(case.ours, str)]
    programs = (proteus.cli.PROGRAM, mone.cli.PROGRAM)
    verbs = {(program.name, verb) for program in programs for verb in program.verbs}
    assert {tuple(line.split()[:2]) for line in lines} == verbs
