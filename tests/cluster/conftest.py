"""These tests cancel jobs and cut links, so they run only inside with_cluster.sh."""

import os
import socket
import sys
from pathlib import Path

import pytest

from tests.cluster.scheduler import ROOT, Holds, IdleWatch, call, until

LONGEST_IDLE_SECONDS = 10
IS_INSIDE = (
    os.environ.get("TEST_CLUSTER") == "/run/cluster"
    and os.environ.get("SLURM_CONF") == "/run/cluster/slurm.conf"
    and socket.gethostname() == "head"
)

collect_ignore_glob = [] if IS_INSIDE else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _private_cluster(tmp_path_factory):
    if not IS_INSIDE:
        pytest.exit("Run these tests with `make test-cluster`.", returncode=2)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = str(ROOT)
    os.environ["PROTEUS_MONE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def holds(tmp_path, monkeypatch):
    """Each test also starts in a folder of its own, and leaves an empty queue."""
    holds = Holds(tmp_path)
    monkeypatch.setenv("HOLDS", str(holds.holds))
    monkeypatch.chdir(tmp_path)
    yield holds
    call("scancel", "--me")
    until(lambda: not call("squeue", "--noheader"))


@pytest.fixture
def no_idling(holds):
    watch = IdleWatch(holds)
    watch.start()
    yield
    watch.ended.set()
    watch.join()
    longest = max(watch.longest.values())
    print(f"The longest idle time of {len(watch.longest)} jobs was {longest:.1f} s.")
    assert longest < LONGEST_IDLE_SECONDS, watch.longest
