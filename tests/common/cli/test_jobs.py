import signal
import sys
from unittest.mock import Mock

import pytest

from common.cli.jobs import Job, Launcher
from common.cli.worker import Outcome
from common.errors import RunFailedError
from common.report.runs import find_runs
from common.runs.failures import read_failures
from proteus.cli import PROGRAM

# Each stands in for the scheduler, and signals the launcher's task that started it.
WARNED = """
import os, pathlib, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getppid(), signal.SIGUSR2)
signal.sigwait([signal.SIGTERM])
time.sleep(0.5)
pathlib.Path(sys.argv[1]).touch()
"""
SCRIPTS = {
    "late": WARNED + "sys.exit(143)",
    "just in time": WARNED,
    "lost": "import os, signal; os.kill(os.getppid(), signal.SIGKILL)",
    "fine": "import pathlib, sys; pathlib.Path(sys.argv[1]).touch()",
}


def test_a_job_that_times_out_or_is_lost_is_recorded_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("submitit")
    cluster = ["hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5"]
    cluster += ["+hydra.launcher.max_num_timeout=0"]
    launcher = Launcher("proteus", PROGRAM.verbs, cluster=cluster)
    launcher._command = lambda job: [sys.executable, "-c", SCRIPTS[job.name], f"{job.name}.saved"]
    with pytest.raises(RunFailedError, match=r"Job late failed.*time limit") as raised:
        launcher.run([Job(name, "train", ()) for name in SCRIPTS], tmp_path)
    failures = read_failures(tmp_path)
    assert sorted(failures) == ["late", "lost"] and "Job lost failed" in str(raised.value)
    assert {path.stem for path in tmp_path.glob("*.saved")} == SCRIPTS.keys() - {"lost"}
    assert "same command to resume" in failures["late"] and "lost it" in failures["lost"]


def test_a_warned_job_has_saved_before_it_is_requeued(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    from common.cli.cluster import _Worker

    monkeypatch.setattr("submitit.JobEnvironment", lambda: Mock(global_rank=0))
    saved, found = tmp_path / "saved", []
    before = signal.signal(signal.SIGUSR2, lambda *_: found.append(saved.exists()))
    try:
        _Worker(out=None)("late", [sys.executable, "-c", SCRIPTS["late"], str(saved)])
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert found == [True]


def test_the_only_job_of_a_sweep_is_named_with_its_cause(
    micro, tmp_path, monkeypatch, proteus_command
):
    refused = Mock(return_value=Outcome(2, "Too many.\nFewer."))
    monkeypatch.setattr("common.cli.jobs.run_in_worker", refused)
    said = proteus_command(*micro, "-m", f"out={tmp_path}", status=2).err
    assert "Job train failed with exit status 2. Too many. Fewer." in said
    assert find_runs(tmp_path)[1] == {tmp_path.name: "Too many. Fewer."}


def test_a_users_failures_file_is_refused_before_the_first_job(micro, tmp_path, proteus_command):
    (tmp_path / "failures.json").write_text('{"mine": 1}')
    said = proteus_command(*micro, "-m", "seed=0,1", f"out={tmp_path}", status=2).err
    assert "did not write it" in said and "Job 1" not in said
    assert (tmp_path / "failures.json").read_text() == '{"mine": 1}'
