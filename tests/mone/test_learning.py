import pytest

from common.runs.folder import RunFolder
from common.runs.results import Results


def matches(run):
    return {row["method"]: row["value"] for row in Results(run).rows() if row["metric"] == "match"}


def test_a_needle_is_found_far_past_the_trained_length_and_not_by_the_controls(
    tmp_path, mone_command
):
    recipe = ("recipe=demo", "data.tasks=[niah_single_2]", "data.context=72", "init.samples=256")
    steps = ("backbone.steps=100", "trainer.max_steps=120", "trainer.accelerator=cpu")
    mone_command("train", *recipe, *steps, f"out={tmp_path}")
    settings = ("eval.tasks=niah_single_2", "eval.lengths=576", "eval.samples=20")
    mone_command("eval", f"run={tmp_path}", *settings, "eval.controls=true")
    scores = matches(tmp_path)
    assert scores["mone"] >= 0.8 and scores["unwritten"] < 0.1 and scores["swapped"] < 0.1
    assert not RunFolder(tmp_path).record().get("validation_warning")


@pytest.mark.slow
def test_the_default_recipe_learns_several_keys_on_a_backbone_from_random_weights(
    tmp_path, mone_command
):
    mone_command("train", "recipe=tiny-paper", "trainer.accelerator=cpu", f"out={tmp_path}")
    mone_command("eval", f"run={tmp_path}", "eval.tasks=niah_multikey_1", "eval.controls=true")
    scores = matches(tmp_path)
    assert scores["mone"] > 0.9 and scores["unwritten"] < 0.05 and scores["swapped"] < 0.05
