"""Both commands on a GPU. These need the whole package."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu


def run(*arguments):
    pytest.importorskip("lightning")
    pytest.importorskip("hydra")
    result = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == 0 and "takes the place of" not in result.stderr, result.stderr


@pytest.mark.parametrize("name", ["titans", "comba", "swla", "hope"])
def test_the_fused_kernels_train_as_torch_does(name, device, tmp_path):
    losses = []
    for kernel in ("auto", "torch"):
        out = tmp_path / kernel
        run(
            "proteus",
            "train",
            f"model={name}",
            f"kernel={kernel}",
            "trainer.max_steps=50",
            f"out={out}",
        )
        losses.append(json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["val/loss"])
    assert losses[0] == pytest.approx(losses[1], rel=0.03) and losses[0] < 3.5


@pytest.mark.parametrize("program", ["proteus", "mone"])
def test_a_reproduction(program, device, tmp_path):
    run(program, "reproduce", "all", "scale=smoke", f"out={tmp_path}")
    assert "missing" not in (tmp_path / "report/table1.csv").read_text()
