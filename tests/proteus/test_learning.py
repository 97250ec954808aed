import pytest

from common.runs.folder import RunFolder


@pytest.mark.parametrize("name", ["comba", "titans"])
@pytest.mark.parametrize("write", [True, False])
def test_recall_is_learned_through_the_memory_alone(name, write, tmp_path, proteus_command):
    task = ("recipe=recall", "data.pairs=4", "data.gap=16", "data.context=32", "data.batch_size=16")
    model = (f"model={name}", "schedule.blocks=1", f"model.write={write}")
    steps = ("trainer.max_steps=200", "data.validation_samples=128", "trainer.accelerator=cpu")
    proteus_command("train", *task, *model, *steps, f"out={tmp_path}")
    accuracy = RunFolder(tmp_path).metrics()[-1]["val/accuracy"]
    assert accuracy > 0.8 if write else accuracy < 0.1
