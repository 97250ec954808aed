"""Commands in real processes, without paying for the imports each time."""

import gc
import multiprocessing
import os
import socket
import sys

HEAVY = [
    "proteus.cli",
    "proteus.train",
    "proteus.evaluate",
    "mone.cli",
    "mone.verbs.train",
    "mone.verbs.evaluate",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([*HEAVY, "common.train.sharding", "torch._dynamo", __name__])


def start(program, arguments, log, environment=(), before=None):
    """Return a running process, which prints to the file `log`. It calls `before` first."""
    whole = dict(os.environ) | dict(environment)
    process = CONTEXT.Process(
        target=_run, args=(program, list(map(str, arguments)), log, whole, before)
    )
    process.start()
    return process


def finish(processes, log, status=0):
    for process in processes:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in processes] == [status] * len(processes), log.read_text()
    return log.read_text()


def start_ranks(program, arguments, log, ranks=2, before=None):
    """Start each rank as SLURM's srun does."""
    common = {"SLURM_NTASKS": ranks, "SLURM_NTASKS_PER_NODE": ranks, "SLURM_NODEID": 0}
    common |= {"SLURM_JOB_NAME": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    environments = [common | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(ranks)]
    texts = [{key: str(value) for key, value in each.items()} for each in environments]
    return [start(program, arguments, log, each, before) for each in texts]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run(program, arguments, log, environment, before):
    import torch

    gc.freeze()  # as a command does after its imports; a collection would copy every page
    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(log, "a") as file:  # noqa: PTH123
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if before:
        before()
    sys.exit(sys.modules[f"{program}.cli"].main(arguments))


def files_of_at_most(size):
    """As on a full disk, a write past `size` bytes fails."""
    import resource
    import signal

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
