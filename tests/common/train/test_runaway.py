import pytest

from common.runs.folder import RunFolder
from common.train.runaway import DivergedError, RunawayWatch, general_advice

UNSTABLE = (
    *("train", "recipe=long-context", "model.mixer=titans_v1", "schedule.blocks=1"),
    *("data.context=1280", "data.validation_samples=1", "trainer.max_steps=1"),
)


def test_a_spike_warns_once_and_ten_steps_in_a_row_stop_the_run():
    watch, norms = RunawayWatch(1e6), [1.0, *[1e7] * 9, 1.0, *[1e7] * 9]
    warnings = [watch.observe(norm, step, 100) for step, norm in enumerate(norms, 1)]
    assert [step for step, warning in enumerate(warnings, 1) if warning] == [2]
    with pytest.raises(DivergedError, match="since step 12"):
        watch.observe(1e7, 21, 100)


def test_the_learning_rate_is_blamed_only_after_an_update():
    assert "lower optimizer.lr" in general_advice(2)
    assert "learning rate is not the cause" in general_advice(1)


def test_an_unstable_model_is_named_and_its_run_fails(tmp_path, proteus_command):
    said = proteus_command(
        *UNSTABLE, "trainer.gradient_norm_limit=1e3", f"out={tmp_path}", status=1
    ).err
    assert "has exploded" in said and "model.mixer=titans," in said
    assert "optimizer.lr" not in said and RunFolder(tmp_path).record()["status"] == "failed"
    said = proteus_command(*UNSTABLE, "trainer.gradient_norm_limit=null", f"out={tmp_path}").err
    assert "Warning: The gradient norm is" in said and RunFolder(tmp_path).record()["warning"]
