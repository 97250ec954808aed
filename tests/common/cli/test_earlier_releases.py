"""Runs, sweeps and reproductions that an earlier release began, met with today's defaults."""

import csv
import json
import shlex
import shutil

import pytest
import yaml

from common.cli.jobs import Launcher
from common.errors import UserError
from common.runs import upgrade
from common.runs.folder import RunFolder
from common.runs.resuming import require_own_folder
from tests.helpers import FIXTURES, PROGRAMS, composer, snapshot


@pytest.fixture
def started(monkeypatch):
    """Collect the jobs that a command would run."""
    jobs = []
    monkeypatch.setattr(Launcher, "run", lambda _, ready, *rest, **more: jobs.extend(ready))
    return jobs


@pytest.mark.parametrize("release", ["v1", "v2"])
@pytest.mark.parametrize("program", ["proteus", "mone"])
def test_the_refusal_of_an_old_command_prints_the_one_that_resumes(
    program, release, tmp_path, monkeypatch, run_command
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / release, tmp_path / "a b"))
    run, main = RunFolder(f"{program}_run"), PROGRAMS[program].main
    shutil.rmtree(run.model, ignore_errors=True)  # one of the four had finished
    refusal = run_command(main, ["train", "recipe=demo", f"out={run.path}"], 2).err
    name, *arguments = shlex.split(refusal.rpartition(": ")[2])
    assert name == program
    run_command(main, arguments, 0)
    assert run.is_finished()


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_no_job_joins_an_old_sweep_with_other_values(release, started, tmp_path, proteus_command):
    shutil.copytree(FIXTURES / release / "proteus_run", tmp_path / "seed=1")
    before = snapshot(tmp_path)
    refusal = proteus_command("train", "-m", "seed=0,1", f"out={tmp_path}", status=2).err
    assert "holds a run with another config" in refusal and "No job was started" in refusal
    assert not started and snapshot(tmp_path) == before


def test_a_job_that_starts_beside_an_old_run_says_so(
    started, finished_run, tmp_path, proteus_command
):
    for name, run in (("old", FIXTURES / "v2/proteus_run"), ("new", finished_run)):
        shutil.copytree(run, tmp_path / name / "seed=7")
        said = proteus_command("train", "-m", "seed=0,1", f"out={tmp_path / name}").err
        assert ("an earlier release began" in said) == (name == "old")
    assert len(started) == 4


def test_an_old_reproduction_goes_on_only_with_the_values_that_it_had(
    started, tmp_path, proteus_command
):
    settings = composer("proteus reproduce").compose(["scale=smoke"])["proteus"]
    settings |= {"train": ["trainer.max_steps=7"], "figure3_blocks": [1], "rates": [1, 2, 3]}
    entry = {"settings": settings, "overrides": []}
    manifest = {"format": 1, "program": "proteus", "scale": "smoke", "targets": {"figure3": entry}}
    (tmp_path / "reproduce.json").write_text(json.dumps(manifest))
    command = ("reproduce", "figure3", "scale=smoke", f"out={tmp_path}")
    refusal = proteus_command(*command, status=2).err
    assert "An earlier release began" in refusal and not started
    advised = shlex.split(refusal.rpartition("its values: ")[2])
    proteus_command(*command, *(key for key in advised if "rates" not in key))  # no job has them
    assert [job.verb for job in started] == ["train", "eval"]
    assert "trainer.max_steps=7" in started[0].arguments


def test_a_renamed_study_of_an_old_reproduction_is_reported(tmp_path, proteus_command):
    settings = {"sizes": ["micro"], "readings": ["values"], "readings_models": ["comba"]}
    targets = {"readings": {"settings": settings, "overrides": []}}
    manifest = {"format": 1, "program": "proteus", "scale": "smoke", "targets": targets}
    (tmp_path / "reproduce.json").write_text(json.dumps(manifest))
    proteus_command("report", tmp_path)
    with (tmp_path / "report/layouts.csv").open() as file:
        arms = {(row["model"], row["layout"]) for row in csv.DictReader(file)}
    assert arms == {("comba", "base"), ("comba", "values")}


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("mone train memory.init=random", "It is now init.name."),
        ("mone train +memory.standardize=true", "It was removed."),
        ("mone reproduce table1 distillation=1", "It is now loss.distillation."),
        ("proteus reproduce readings", "It is now layouts."),
        ("proteus reproduce layouts proteus.readings=[keys]", "It is now proteus.layouts."),
    ],
)
def test_the_refusal_of_an_old_name_gives_the_new_one(command, advice, run_command):
    program, *arguments = command.split()
    assert advice in run_command(PROGRAMS[program].main, arguments, 2).err


@pytest.mark.parametrize(("model", "heads"), [("swla", 24), ("comba", 6)])
def test_a_large_run_that_counted_its_heads_still_matches_its_command(model, heads, tmp_path):
    config = composer("proteus").load(["size=760m", f"model={model}", f"out={tmp_path}"])
    RunFolder(tmp_path).update_record(status="interrupted")

    def store(num_heads):
        stored = config.to_dict()
        stored["model"] |= {"num_heads": num_heads, "head_dim": None}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))

    store(heads)
    require_own_folder(config)
    store(2 * heads)
    with pytest.raises(UserError, match=r"model\.head_dim: \d+ there"):
        require_own_folder(config)


def test_only_an_old_reproduction_gets_the_recipes_that_it_implied():
    entry = {"settings": {"capacity": ["size=tiny", "seed=1"]}, "overrides": ["backbone=tiny"]}
    current = entry | {"release": "0.3.0"}
    targets = upgrade.reproduction({"targets": {"old": entry, "new": current}})["targets"]
    assert targets["new"] == current
    assert targets["old"]["settings"] == {"capacity": ["size=tiny", "recipe=mqar", "seed=1"]}
    assert targets["old"]["overrides"] == ["recipe=tiny"]
