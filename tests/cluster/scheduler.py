"""The private SLURM, as a test sees it from the head node."""

import json
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
# A node of this cluster has one CPU and no GPU.
TWO_NODES = ("--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=0", "--cpus-per-task=1")
HELD = "optimizer._target_=tests.cluster.holding.HeldAdamW"
EVERY_STEP = ("trainer.log_every_n_steps=1", "trainer.accelerator=cpu")


def call(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, call("squeue")
        time.sleep(0.5)
    return value


def submit(*command):
    """Queue a command through scripts/slurm.sh, and return the job's id."""
    return call("sbatch", "--parsable", *TWO_NODES, ROOT / "scripts/slurm.sh", *command)


def fact(job, name):
    return call("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")


def finish(job, state="COMPLETED"):
    """Wait for a job of `submit` to end, and return what it printed."""
    until(lambda: fact(job, "State") not in ("PENDING", "RUNNING", "COMPLETING"))
    said = Path(f"slurm-{job}.out").read_text()
    assert fact(job, "State") == state, said
    assert "Traceback" not in said, said
    return said


def run_out_of_time(job):
    """Move the time limit so near that SLURM's warning is due. It checks every 30 seconds."""
    call("scontrol", "update", f"JobId={job}", "EndTime=now+110seconds")


def preempt():
    call("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")


def losses(run):
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["train/loss"], row.get("val/loss")) for row in rows]


def record(run):
    return json.loads(Path(run, "run.json").read_text())


def saved_steps(run):
    return sorted(int(path.stem.removeprefix("step-")) for path in Path(run).glob("*/step-*.ckpt"))


class Holds:
    """Holds each training with `HeldAdamW` in the second step of every launch."""

    def __init__(self, folder):
        self.holds, self.waiting = folder / "holds", folder / "waiting"
        self.holds.mkdir()
        self.waiting.mkdir()
        self.seen = set()

    def hold(self, part_of_command):
        (self.holds / part_of_command).touch()

    def release(self, part_of_command):
        (self.holds / part_of_command).unlink()

    def pids(self):
        return {int(file.name) for file in self.waiting.iterdir()}

    def next_processes(self, count):
        """Wait until that many further processes are held, and return them."""
        until(lambda: len(self.pids() - self.seen) >= count)
        new = self.pids() - self.seen
        self.seen |= new
        return [psutil.Process(pid) for pid in new]


class IdleWatch(threading.Thread):
    """Finds the longest time for which all of a job's processes slept at once.

    A process that waits for a CPU or a disk is not asleep, so a busy machine does not add to it.
    """

    def __init__(self, holds):
        super().__init__(daemon=True)
        self.holds, self.ended = holds, threading.Event()
        self.longest = {}  # seconds, by job

    def run(self):
        active = {}
        while not self.ended.wait(0.25):
            jobs, now = self._is_active_by_job(), time.monotonic()
            active = {job: now if busy else active.get(job, now) for job, busy in jobs.items()}
            for job, since in active.items():
                self.longest[job] = max(self.longest.get(job, 0), now - since)

    def _is_active_by_job(self):
        jobs, held = {}, self.holds.pids()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if job := process.environ().get("SLURM_JOB_ID"):
                    is_busy = process.status() != psutil.STATUS_SLEEPING or process.pid in held
                    jobs[job] = jobs.get(job) or is_busy
        return jobs
