"""`status`, on folders in each state. test_watching.py has it on real jobs."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from common.base.terminal import duration
from common.report.runs import find_runs
from common.report.scores import overview
from common.runs import heartbeat
from common.runs.folder import RunFolder
from common.runs.job_list import JobList
from common.runs.status import statuses
from tests.helpers import FIXTURES, python, snapshot, wait_for

PROGRESS = {"phase": "training", "step": 50, "steps": 2000, "loss": 2.5, "tokens_per_second": 9000}


def stored_run(folder, status="running", **record):
    """A run of an earlier release, at step 2 of 6."""
    shutil.copytree(FIXTURES / "v1/proteus_run", folder, ignore=shutil.ignore_patterns("*.ckpt"))
    (run := RunFolder(folder)).update_record(status=status, **record)
    return run


def beat_elsewhere(file, age, in_phase=0, **progress):
    """A line from another machine, on which a process has the id of ours."""
    now = time.time() - age
    line = {"format": 1, "time": now, "host": "node7", "pid": os.getpid(), "slurm_job": "41"}
    line |= {"pid_space": "another", "progress": PROGRESS | {"since": now - in_phase} | progress}
    with file.open("a") as log:
        log.write(json.dumps(line) + "\n")


def states(root):
    return {job.name: job.state for job in statuses(root).values()}


@pytest.fixture
def table(proteus_command):
    def read(folder):
        _, *lines, _, summary = proteus_command("status", folder).out.splitlines()
        return {name: cells for name, *cells in (re.split("  +", line) for line in lines)}, summary

    return read


def test_a_job_on_another_machine_is_judged_by_its_heartbeat(tmp_path, table):
    for name, age in {"alive": 30, "killed": 600, "frozen": 600, "hung": 0}.items():
        file = stored_run(tmp_path / name).heartbeat.file
        beat_elsewhere(file, age + 10, step=40)
        beat_elsewhere(file, age, in_phase=900 * (name == "hung"), seconds_per_step=2)
        with file.open("a") as log:
            log.write('{"format": 1, "ti')
    with RunFolder(tmp_path / "frozen").locked():
        before = snapshot(tmp_path)
        rows, summary = table(tmp_path)
        assert snapshot(tmp_path) == before
    values, where = ["50/2,000", "2.5000", "9,000"], "on node7 (SLURM job 41)"
    assert rows["alive"] == ["running", *values, "1h 05m", f"Training {where}."]
    assert rows["hung"][-1] == f"Training {where}, with no step for 15m 00s."
    assert rows["killed"][:-1] == ["dead", *values, "-"] and "was 10m" in rows["killed"][-1]
    assert rows["frozen"][0] == "stalled"
    assert summary.startswith("4 jobs: 2 running, 1 stalled, 1 dead.")


def test_a_busy_process_beats_and_its_death_here_shows_at_once(tmp_path):
    script = """
import sys
from common.runs import folder, heartbeat
heartbeat.INTERVAL = 0.01
with folder.RunFolder(sys.argv[1]).heartbeat.beating():
    while True: pass
"""
    run = RunFolder(tmp_path / "a")
    with subprocess.Popen([sys.executable, "-c", script, run.path]) as process:
        try:
            wait_for(run.heartbeat.last)
            first = run.heartbeat.last()
            wait_for(lambda: run.heartbeat.last().time > first.time)
            assert states(tmp_path) == {"a": "running"}
        finally:
            process.kill()
    assert states(tmp_path) == {"a": "dead" if sys.platform == "linux" else "running"}


def test_a_heartbeat_leaves_nothing_and_needs_no_disk(tmp_path):
    with RunFolder(tmp_path / "new/run").heartbeat.beating():
        assert states(tmp_path) == {"new/run": "running"}
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    jobs = JobList(tmp_path / "file/sweep")
    with jobs.queued({"a": "train"}), jobs.running("a"):
        jobs.end("a", None)


def test_a_run_with_no_heartbeat_is_judged_by_its_lock(tmp_path, table):
    run = stored_run(tmp_path / "old")
    with run.locked():
        assert table(run.path)[0] == {"old": ["running", "2/6", "5.6552", "3,773", "0s"]}
        assert statuses(run.path)[run.path].seconds_left == pytest.approx(4 * 64 / 3773, rel=1e-3)
    assert states(tmp_path) == {"old": "dead"}


def test_every_stored_run_has_a_status():
    found = statuses(FIXTURES)
    for record in FIXTURES.rglob("run.json"):
        job, stored = found[record.parent], json.loads(record.read_text())
        assert job.state == stored["status"].replace("running", "dead") and job.progress.steps
    assert found[FIXTURES / "v1/reproduction/cost/qwen2.5-0.5b"].note == "Exit status 1."


def test_a_stored_sweep_opens():
    jobs = {job.name: job for job in statuses(FIXTURES / "v3/sweep").values()}
    assert {name: job.state for name, job in jobs.items()} == {
        "eval=niah": "done",
        "seed=0": "dead",
        "seed=1": "not started",
    }
    assert jobs["seed=0"].progress.step == 7


def test_the_jobs_of_a_sweep_from_queued_to_ended(tmp_path, monkeypatch):
    jobs, verbs = JobList(tmp_path), {"a": "train", "a: score": "eval", "b": "eval", "c": "eval"}
    with jobs.queued(verbs):
        assert set(states(tmp_path).values()) == {"queued"}
        with jobs.running("a"):
            assert list(states(tmp_path).values()) == ["running", *["queued"] * 3]
            with monkeypatch.context() as later:
                later.setattr(heartbeat, "SILENCE", 0)
                assert list(states(tmp_path).values()) == ["dead", *["not started"] * 3]
        stored_run(tmp_path / "a", "interrupted")
        assert states(tmp_path)["a"] == "queued"  # as after a time limit
        jobs.end("a: score", None)
        jobs.end("b", "It ran out of memory.")
        with jobs.running("c"):
            pass
    assert list(states(tmp_path).values()) == ["interrupted", "done", "failed", "interrupted"]
    beat_elsewhere(jobs.heartbeat("c").file, age=600)
    assert states(tmp_path)["c"] == "dead"
    with jobs.queued(verbs):
        assert set(states(tmp_path).values()) == {"queued"}
        jobs.end("a", "It was killed.")
    RunFolder(tmp_path / "a").update_record(status="done")  # by its own command
    assert states(tmp_path)["a"] == "done"
    jobs.end("a", None)
    shutil.rmtree(tmp_path / "a")
    assert states(tmp_path)["a"] == "not started"


def test_a_report_tells_a_dead_run_from_a_running_one(tmp_path):
    for name, age in {"alive": 0, "killed": 600}.items():
        beat_elsewhere(stored_run(tmp_path / name).heartbeat.file, age)
    runs, problems = find_runs(tmp_path)
    assert [why.split(".")[0] for why in problems.values()] == ["It is running", "It is dead"]
    assert {"running", "dead"} <= {
        p.value for p in overview(runs).points if isinstance(p.value, str)
    }


def test_names_and_errors_stay_on_their_line(tmp_path, proteus_command):
    name = os.fsdecode(b"\x1b[2J{0}\nb done\xff")
    stored_run(tmp_path / name, "failed", error="\x1b]0;x\x07\r\nc done")
    out = proteus_command("status", tmp_path).out
    assert len(out.splitlines()) == 4 and out.replace("\n", "").isprintable() and "{0}" in out


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("run.json", "{"),
        ("metrics.jsonl", '{"step": "x"}'),
        (".heartbeat", '{"format": 2}'),
        (".jobs/jobs.json", '{"format": 1, "jobs": 3}'),
    ],
)
def test_a_damaged_file_costs_one_line(file, content, tmp_path):
    for name in ("bad", "good"):
        stored_run(tmp_path / name, "done")
    (tmp_path / "bad/.jobs").mkdir()
    (tmp_path / "bad" / file).write_text(content)
    assert states(tmp_path) == {"bad": "unreadable", "good": "done"}


def test_wrong_folders_are_refused(tmp_path, mone_command):
    assert "one folder" in mone_command("status", status=2).err
    assert "not a folder" in mone_command("status", tmp_path / ("x" * 300), status=2).err
    assert "no job below" in mone_command("status", tmp_path, status=2).err


def test_200_runs_need_no_torch(tmp_path):
    first = stored_run(tmp_path / "0", steps=3)
    for number in range(1, 200):
        shutil.copytree(first.path, tmp_path / str(number))
    script = """
import sys, mone.cli, proteus.cli
for program in (proteus, mone):
    assert program.cli.main(["status", sys.argv[1]]) == 0
assert not {"torch", "transformers", "lightning", "numpy"} & sys.modules.keys()
"""
    assert python("-c", script, tmp_path).stdout.count("200 jobs: 200 dead.") == 2


def test_durations():
    shown = [duration(seconds) for seconds in (-1, 59.6, 3599, 3900, 200_000)]
    assert shown == ["0s", "1m 00s", "59m 59s", "1h 05m", "2d 07h"]
