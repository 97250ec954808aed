import sys

import pytest

from common.cli.jobs import Job, Launcher
from common.cli.worker import Outcome
from common.errors import RunFailedError
from common.report.runs import find_runs
from common.runs.failures import read_failures
from proteus.cli import PROGRAM

# Each stands in for the scheduler, and signals the launcher's task that started it.
SCRIPTS = {
    "late": "import os, signal, time; os.kill(os.getppid(), signal.SIGUSR2); time.sleep(60)",
    "lost": "import os, signal; os.kill(os.getppid(), signal.SIGKILL)",
    "fine": "import pathlib, sys; pathlib.Path(sys.argv[1]).touch()",
}


def test_a_job_that_times_out_or_is_lost_is_recorded_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    submitit = pytest.importorskip("submitit")
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    cluster = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5"]
    cluster += ["+hydra.launcher.max_num_timeout=0"]
    launcher = Launcher("proteus", PROGRAM.verbs, cluster=cluster)
    launcher._command = lambda job: [sys.executable, "-c", SCRIPTS[job.name], f"{tmp_path}/done"]
    with pytest.raises(RunFailedError, match=r"Job late failed.*time limit.*\nJob lost failed"):
        launcher.run([Job(name, "train", ()) for name in SCRIPTS], tmp_path)
    failures = read_failures(tmp_path)
    assert list(failures) == ["late", "lost"] and (tmp_path / "done").exists()
    assert "same command to resume" in failures["late"] and "lost it" in failures["lost"]


def test_the_only_job_of_a_sweep_is_named_with_its_cause(
    micro, tmp_path, monkeypatch, proteus_command
):
    monkeypatch.setattr("common.cli.jobs.run_in_worker", lambda _: Outcome(2, "Too many.\nFewer."))
    said = proteus_command(*micro, "-m", f"out={tmp_path}", status=2).err
    assert "Job train failed with exit status 2. Too many. Fewer." in said
    assert find_runs(tmp_path)[1] == {tmp_path.name: "Too many. Fewer."}


def test_a_users_failures_file_is_refused_before_the_first_job(micro, tmp_path, proteus_command):
    (tmp_path / "failures.json").write_text('{"mine": 1}')
    said = proteus_command(*micro, "-m", "seed=0,1", f"out={tmp_path}", status=2).err
    assert "did not write it" in said and "Job 1" not in said
    assert (tmp_path / "failures.json").read_text() == '{"mine": 1}'
