"""`auto` never trains on the CPU beside GPUs that torch cannot use."""

import pytest
import torch

from common.base import device
from common.errors import UserError
from common.train.hardware import choose_accelerator


@pytest.fixture(autouse=True)
def _without_cuda(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(device, "DEVICE_FILES", tmp_path)
    for name in ("SLURM_GPUS_ON_NODE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


def test_a_cpu_build_is_refused_in_a_job_with_gpus(
    finished_run, tmp_path, monkeypatch, proteus_command
):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    train = ("train", "size=micro", "model=transformer", f"out={tmp_path / 'run'}")
    refusal = proteus_command(*train, status=2).err
    assert "make install CUDA=1" in refusal and "trainer.accelerator=cpu" in refusal
    assert not (tmp_path / "run").exists()
    assert "parameters" in proteus_command(*train, "dry_run=true").out
    scoring = ("eval", f"run={finished_run}", f"out={tmp_path / 'scores'}")
    assert "set device=cpu" in proteus_command(*scoring, status=2).err


def test_a_device_file_shows_a_gpu_unless_it_is_hidden(tmp_path, monkeypatch):
    (tmp_path / "nvidiactl").touch()
    assert choose_accelerator("auto") == "cpu"
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(UserError, match=r"built for CUDA 13\.0, can use none"):
        choose_accelerator("auto")
    assert choose_accelerator("cpu") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_accelerator("auto") == "cpu"
