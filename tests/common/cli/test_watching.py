"""`status` follows real jobs through their phases."""

import time

import pytest

from common.cli.worker import Outcome
from common.runs import heartbeat
from common.runs.status import statuses
from common.train.loop import Training
from common.train.module import TrainingModule
from tests.helpers import wait_for


def test_a_reproduction_is_seen_in_each_phase(tmp_path, monkeypatch, proteus_command):
    monkeypatch.setattr(heartbeat, "INTERVAL", 0.01)
    seen = {}

    def look_before(kind, method, phase):
        original = getattr(kind, method)

        def looking(self):
            if phase not in seen:
                wait_for(lambda: next(iter(statuses(tmp_path).values())).note.startswith(phase))
                seen[phase] = list(statuses(tmp_path).values())
            return original(self)

        monkeypatch.setattr(kind, method, looking)

    look_before(Training, "prepare", "Starting")
    look_before(TrainingModule, "validate", "Validating")
    keys = "scale=smoke", "trainer.accelerator=cpu", "trainer.max_steps=6"
    began = time.monotonic()
    proteus_command(
        "reproduce", "figure4", *keys, "trainer.val_check_interval=4", f"out={tmp_path}"
    )
    for first, *others in seen.values():
        assert first.state == "running" and {job.state for job in others} == {"queued"}
    validating = seen["Validating"][0]
    assert (validating.progress.step, validating.progress.steps) == (4, 6)
    assert 0 < validating.seconds_left < time.monotonic() - began
    ended = statuses(tmp_path).values()
    assert [job.state for job in ended] == ["done"] * len(seen["Starting"])
    assert not list(tmp_path.rglob("*.heartbeat"))


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_dry_run_lists_no_job(dry_run, micro, tmp_path, monkeypatch, proteus_command):
    monkeypatch.setattr("common.cli.jobs.run_in_worker", lambda *_, fork: Outcome(0))
    proteus_command(*micro, "-m", "seed=0,1", f"dry_run={dry_run}", f"out={tmp_path}")
    assert len(statuses(tmp_path)) == (0 if dry_run else 2)
