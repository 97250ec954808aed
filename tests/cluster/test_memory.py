"""A resume's host memory, with a checkpoint that is larger than all else in a process."""

import json
import shutil
from pathlib import Path

from tests.cluster.scheduler import finish, saved_steps, submit

COMMAND = (
    *("proteus", "train", "size=micro", "model=transformer", "schedule.blocks=1", "out=run"),
    *("model.hidden_size=1024", "model.num_hidden_layers=8", "data.context=8", "optimizer.lr=1e-4"),
    *("trainer.accelerator=cpu", "optimizer._target_=tests.cluster.measuring.MeasuredAdamW"),
)


def launch():
    job = submit(*COMMAND)
    assert "Stopped and saved" in finish(job, "FAILED")
    return [json.loads(Path(f"{job}-{rank}.json").read_text()) for rank in (0, 1)]


def test_a_resume_needs_little_more_memory_than_a_fresh_start(monkeypatch):
    """On a CPU the moments end up in host memory anyway, so a copied file hides in the peak.

    It shows in the private memory at the start, before a GPU would have taken the moments.
    """
    monkeypatch.setenv("NO_REQUEUE", "1")
    fresh, resumed = launch(), launch()
    print(f"In MB by rank, a fresh start took {fresh}, and a resume {resumed}.")
    assert saved_steps("run") == [2, 4]
    assert Path("run/checkpoints/step-00000002.ckpt").stat().st_size > 1e9
    shutil.rmtree("run")
    for before, after in zip(fresh, resumed, strict=True):
        assert all(after[name] <= 1.3 * before[name] for name in before)
