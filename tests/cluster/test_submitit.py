"""Sweeps and reproductions through `hydra/launcher=submitit_slurm`."""

import json
import subprocess
from pathlib import Path

from common.runs.status import statuses
from tests.cluster.scheduler import (
    EVERY_STEP,
    HELD,
    fact,
    losses,
    preempt,
    record,
    run_out_of_time,
    saved_steps,
    until,
)

# Under so short a limit, submitit counts every warning as a timeout.
LAUNCHER = ("hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=10")
LAUNCHER += ("hydra.launcher.max_num_timeout=2", HELD, *EVERY_STEP)


def start(*arguments):
    return subprocess.Popen(["proteus", *arguments, *LAUNCHER], stderr=subprocess.PIPE, text=True)


def finish(launcher, status):
    said = launcher.communicate(timeout=1800)[1]
    assert launcher.returncode == status and "Traceback" not in said, said
    return said


def job_of(process):
    return "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**process.environ())


def states(out):
    return {job.name: job.state for job in statuses(Path(out)).values()}


def failures(out):
    return json.loads(Path(out, "failures.json").read_text())["jobs"]


def test_a_sweep_outlives_a_time_limit_a_preemption_and_a_kill(holds, no_idling):
    """The swept key changes no loss, so the jobs can be compared with each other."""
    sweep = ("train", "-m", "size=micro", "trainer.max_steps=7", "checkpoint.every=98,99")
    late, killed = "checkpoint.every=98", "checkpoint.every=99"
    holds.hold(late)
    holds.hold(killed)
    launcher = start(*sweep, "out=sweep")
    trainings = {late in each.cmdline(): each for each in holds.next_processes(2)}
    late_job = job_of(trainings[True])
    assert states("sweep") == {late: "running", killed: "running"}
    trainings[False].parent().kill()  # submitit's own process, which then leaves no result

    run_out_of_time(late_job)
    holds.next_processes(1)
    assert saved_steps(f"sweep/{late}") == [2]
    assert states("sweep") == {late: "running", killed: "failed"}

    preempt()
    holds.next_processes(1)
    assert saved_steps(f"sweep/{late}") == [2, 4]

    holds.release(late)
    holds.release(killed)
    assert f"Job {killed} failed with exit status 1. It was killed" in finish(launcher, 1)
    assert fact(late_job, "RestartCnt") == "2" and list(failures("sweep")) == [killed]
    assert record(f"sweep/{late}")["status"] == "done" and not saved_steps(f"sweep/{killed}")

    finish(start(*sweep, "out=sweep"), 0)
    assert not Path("sweep/failures.json").exists()
    assert losses(f"sweep/{late}") == losses(f"sweep/{killed}")


def test_figure3_outlives_a_time_limit_and_a_kill(holds, no_idling):
    target = ("reproduce", "figure3", "scale=smoke", "out=figure")
    late, killed = "blocks1-seed0", "blocks2-seed0"  # the two jobs that start first
    holds.hold(late)
    holds.hold(killed)
    launcher = start(*target)
    trainings = {late in " ".join(each.cmdline()): each for each in holds.next_processes(2)}
    late_job = job_of(trainings[True])
    trainings[False].kill()  # as when it runs out of memory
    run_out_of_time(late_job)
    trainings[True].wait(120)
    holds.release(late)
    holds.release(killed)
    assert "killed by signal 9" in finish(launcher, 1)
    assert fact(late_job, "RestartCnt") == "1"
    assert len(failures("figure")) == 2  # the training and its evaluation
    assert len(list(Path("figure").rglob("results.jsonl"))) == 5

    finish(start(*target), 0)
    assert not Path("figure/failures.json").exists()
    assert len(list(Path("figure").rglob("results.jsonl"))) == 6
    assert Path("figure/report/index.html").exists()


def test_a_job_on_two_nodes_is_requeued_once(holds, no_idling):
    holds.hold("out=run")
    nodes = ("hydra.launcher.nodes=2", "trainer.num_nodes=2")
    launcher = start("train", "-m", "size=micro", "trainer.max_steps=4", *nodes, "out=run")
    ranks = holds.next_processes(2)
    run_out_of_time(job := ranks[0].environ()["SLURM_JOB_ID"])
    until(lambda: saved_steps("run") == [2])
    holds.release("out=run")
    finish(launcher, 0)
    assert fact(job, "RestartCnt") == "1" and record("run")["hardware"]["devices"] == 2
    assert [step for step, *_ in losses("run")] == [1, 2, 3, 4]
