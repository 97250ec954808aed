"""The environments that torchrun, sbatch and srun give their processes."""

import pytest
import torch

from common.base.launch import own_rendezvous
from common.cli.worker import Outcome
from common.runs.folder import RunFolder
from common.train.hardware import peak_flops
from tests.common.train.test_distributed import require_same_training, run
from tests.forking import finish, free_port, start

NINE_STEPS = (
    *("train", "size=micro", "data.context=128", "data.batch_size=4", "seed=7"),
    *("trainer.max_steps=9", "trainer.log_every_n_steps=1", "data.validation_samples=3"),
    "trainer.accelerator=cpu",
)
TWO = ("trainer=ddp", "trainer.devices=2")


def batch_script(tasks):
    job = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "test", "SLURM_NTASKS": tasks, "SLURM_NODEID": 0}
    return job | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODELIST": "127.0.0.1"}


def launch(arguments, out, *environments, status=0):
    log = out.with_suffix(".log")
    texts = [{key: str(value) for key, value in each.items()} for each in environments]
    return finish(
        [start("proteus", (*arguments, f"out={out}"), log, e) for e in texts], log, status
    )


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run("proteus", NINE_STEPS, out := tmp_path_factory.mktemp("one") / "run")
    return out


@pytest.mark.parametrize("launcher", ["torchrun in a one-task job", "srun -n 2"])
def test_two_processes_give_titans_the_losses_of_one(launcher, one_process, tmp_path):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    if launcher == "srun -n 2":
        shared = batch_script(2) | address | {"SLURM_STEP_ID": 0}
        ranks = [shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in (0, 1)]
    else:
        shared = batch_script(1) | address | {"TORCHELASTIC_RUN_ID": "a", "GROUP_RANK": 0}
        shared |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 1}
        ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in (0, 1)]
    assert launch((*NINE_STEPS, *TWO), tmp_path / "two", *ranks).count("val/loss") == 1
    require_same_training(tmp_path / "two", one_process)


def test_a_batch_script_with_four_tasks_runs_the_command_once(one_process, tmp_path):
    launch(NINE_STEPS, tmp_path / "run", batch_script(4))
    require_same_training(tmp_path / "run", one_process)


@pytest.mark.slow
def test_a_sweep_in_a_one_task_job_starts_its_own_ranks(one_process, tmp_path):
    """`reproduce` runs its jobs in the same way."""
    launch((*NINE_STEPS, "-m", *TWO), tmp_path / "run", batch_script(1) | {"SLURM_STEP_ID": 0})
    assert RunFolder(tmp_path / "run").record()["hardware"]["devices"] == 2
    require_same_training(tmp_path / "run", one_process)


def test_each_job_under_torchrun_meets_in_a_store_of_its_own(monkeypatch):
    """In torchrun's, the quicker rank would find its peer's address from the job before."""
    assert own_rendezvous() == {}
    agent = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    torchrun = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.port)}
    torchrun |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    for name, value in torchrun.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("common.base.launch.find_free_network_port", iter([41, 42]).__next__)
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        assert [own_rendezvous(), own_rendezvous()] == [
            {"MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": "False"} for port in ("41", "42")
        ]


def test_a_sweep_gives_each_job_its_own_rendezvous(proteus_command, micro, tmp_path, monkeypatch):
    meetings, given = [{"MASTER_PORT": "41"}, {"MASTER_PORT": "42"}], []

    def worker(command, variables=None):
        given.append(variables)
        return Outcome(0)

    monkeypatch.setattr("common.base.launch.own_rendezvous", iter(meetings).__next__)
    monkeypatch.setattr("common.cli.jobs.run_in_worker", worker)
    proteus_command(*micro, "-m", *TWO, "seed=0,1", f"out={tmp_path}")
    assert given == meetings


def test_an_h200_has_a_peak_rate(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H200")
    assert peak_flops(torch.device("cuda"), "bf16-mixed") == pytest.approx(989e12, rel=0.01)


@pytest.mark.slow
def test_no_rank_of_a_sweep_erases_a_failure(tmp_path):
    shared = batch_script(2) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [shared | {"SLURM_STEP_ID": 0, "SLURM_PROCID": r, "SLURM_LOCALID": r} for r in (0, 1)]
    diverging = ("-m", "model=transformer", "trainer.gradient_norm_limit=1e-9")
    launch((*NINE_STEPS, *TWO, *diverging), tmp_path / "run", *ranks, status=1)
    assert "exploded" in (tmp_path / "run/failures.json").read_text()
