"""scripts/slurm.sh on two nodes."""

import time
from pathlib import Path

import psutil
import pytest

from tests.cluster.scheduler import (
    EVERY_STEP,
    HELD,
    call,
    fact,
    finish,
    losses,
    preempt,
    record,
    run_out_of_time,
    saved_steps,
    submit,
    until,
)

SHORT = (HELD, *EVERY_STEP, "trainer.max_steps=7", "data.validation_samples=4")
PROTEUS = ("proteus", "train", "size=micro", "schedule.blocks=4", *SHORT)
MONE = ("mone", "train", "recipe=tiny", "backbone.hidden_size=32", "backbone.steps=3", *SHORT)
MONE += ("init.samples=4", "data.batch_size=4")


@pytest.fixture(scope="module")
def unbroken():
    """Return the losses of a command that nothing interrupts."""
    known = {}

    def run(command):
        if command not in known:
            finish(submit(*command, "out=unbroken"))
            known[command] = losses("unbroken")
            assert [step for step, *_ in known[command]] == [1, 2, 3, 4, 5, 6, 7]
        return known[command]

    return run


@pytest.mark.parametrize("command", [PROTEUS, MONE], ids=["proteus", "mone"])
def test_a_time_limit_and_a_preemption_change_no_loss(command, unbroken, holds, no_idling):
    expected = unbroken(command)
    holds.hold("out=run")
    job = submit(*command, "out=run")
    ranks = holds.next_processes(2)
    assert {rank.environ()["SLURMD_NODENAME"] for rank in ranks} == {"node1", "node2"}

    run_out_of_time(job)
    holds.next_processes(2)
    assert saved_steps("run") == [2]

    preempt()
    holds.next_processes(2)
    assert saved_steps("run") == [2, 4]

    holds.release("out=run")
    finish(job)
    assert fact(job, "RestartCnt") == "2"
    assert losses("run") == expected


def test_a_node_that_is_cut_off_is_named_and_the_same_command_resumes(unbroken, holds):
    expected, timeout = unbroken(PROTEUS), 30
    command = (*PROTEUS, "checkpoint.every=1", f"trainer.timeout_minutes={timeout / 60}", "out=run")
    holds.hold("out=run")
    job = submit(*command)
    ranks = {rank.environ()["SLURMD_NODENAME"]: rank for rank in holds.next_processes(2)}
    call("ip", "link", "set", "node2", "nomaster")  # its packets vanish, and no one is told
    try:
        cut_at = time.time()
        holds.release("out=run")
        assert not psutil.wait_procs([ranks["node1"]], timeout + 30)[1]
        print(f"With a timeout of {timeout} s, node1 ended after {time.time() - cut_at:.0f} s.")
    finally:
        call("ip", "link", "set", "node2", "master", "switch")
    assert Path("run/run.json").stat().st_mtime - cut_at < timeout + 5
    assert record("run")["error"].startswith("node1 lost contact")
    assert "node1 lost contact" in finish(job, "FAILED")
    assert saved_steps("run") == [1]

    finish(submit(*command))
    assert losses("run") == expected


def test_a_cancelled_job_saves_and_stays_cancelled(holds):
    holds.hold("out=run")
    job = submit(*PROTEUS, "out=run")
    holds.next_processes(2)
    call("scancel", job)
    until(lambda: saved_steps("run") == [2], 60)
    finish(job, "CANCELLED")


def test_the_jobs_of_a_reproduction_follow_each_other_at_once(no_idling):
    target = ("reproduce", "figure3", "scale=smoke", "proteus.figure3_blocks=[4]")
    finish(submit("proteus", *target, "trainer.accelerator=cpu", "out=figure"))
    assert Path("figure/report/index.html").exists()
    assert not Path("figure/failures.json").exists()
